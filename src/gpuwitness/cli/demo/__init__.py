"""The tour, and the evidence from a real card that it checks."""
