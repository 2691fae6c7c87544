"""Speed and memory benchmarks, in which Branchwise and its peers take turns in one run."""
