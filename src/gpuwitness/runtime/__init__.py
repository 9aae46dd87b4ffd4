"""Runs a PyTorch script on a device of its choosing. It knows nothing of records."""
