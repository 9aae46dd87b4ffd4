"""Dependent reads of a table, which show capacity and bandwidth."""
