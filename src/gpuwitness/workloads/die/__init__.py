"""Races and round trips whose times tell one die from another."""
