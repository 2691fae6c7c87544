"""Starts worker processes on Ray: `client` asks the `broker` process, which places a `relay` actor on a node."""
