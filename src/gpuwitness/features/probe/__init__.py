"""A card's arithmetic, and the order of its libraries' products, from their outputs alone."""
