"""Worker processes, for serving and for batch jobs, started on this machine or by Ray.

A `_worker` module runs in the child, a `_pool` supervises children from the parent, and a search holds a `_client`.
"""
