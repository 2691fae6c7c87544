"""Runs a model over many branches at once: scheduling, execution and sampling."""
