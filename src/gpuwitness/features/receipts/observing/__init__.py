"""Turns a running script into the entries of a receipt."""
