"""Tells cards of one model apart by their silicon. For many hosts, see `take_readings` and `find_dies`."""
