"""What holds the virtual device's memory and runs its kernels: a CPU, or a card."""
