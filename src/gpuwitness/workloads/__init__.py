"""One file a workload: its parameters, and one leaf on the CPU."""
