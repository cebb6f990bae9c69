"""The benchmark suite: workloads, their peers, and the method that times them."""
