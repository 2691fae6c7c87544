"""Groups of ranks, and a generator whose backbone is sharded over one."""
