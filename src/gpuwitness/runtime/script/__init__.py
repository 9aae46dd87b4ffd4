"""Runs a PyTorch script as it is. The caller says whose kernels run, and what a step is."""
