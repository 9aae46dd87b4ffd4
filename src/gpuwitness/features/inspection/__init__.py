"""inspect: what a script would do on a card, learned from a run in which nothing large is computed."""
