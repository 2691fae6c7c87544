"""The `branchwise` command: its arguments, and the tables that it prints."""

from branchwise.flows.cli.app import main

__all__ = ["main"]
