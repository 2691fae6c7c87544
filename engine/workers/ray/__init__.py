"""Starts worker processes on Ray: `client` asks the `driver` process, which places an `actor` on a node."""
