"""Long matrix products, which show a card's arithmetic and its rate."""
