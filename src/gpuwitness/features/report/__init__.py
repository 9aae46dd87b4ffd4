"""A verified record as a page, a statement or a proof."""
