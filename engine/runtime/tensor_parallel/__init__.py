"""Tensor parallelism: groups of ranks, and a generator whose backbone is sharded over one."""
