"""The operators of the virtual device."""
