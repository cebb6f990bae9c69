"""Every module here has `workloads(quick)`, which gives `Workload`s. The suite finds them by itself."""
