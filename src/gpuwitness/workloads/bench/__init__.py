"""The benchmark's workloads. Only `card.py` knows of CUDA: a simulated host runs the rest unchanged."""
