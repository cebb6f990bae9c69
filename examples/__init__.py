"""Kernels in plain tile source. Each file runs as a script, and checks its result against NumPy."""
