"""Kernels whose blocks cooperate through atomics."""
