"""Runs a script on PyTorch's own kernels: on a real card, or on a CPU that follows them."""
