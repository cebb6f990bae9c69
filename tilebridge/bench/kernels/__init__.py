"""The workloads as users would write them, in each language."""
