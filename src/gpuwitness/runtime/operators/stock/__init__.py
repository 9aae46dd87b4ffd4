"""Stock PyTorch's CUDA kernels, followed to the bit on a CPU. Each file here is one family of them."""
