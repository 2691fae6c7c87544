"""One module for each `workload` of `bench`."""
