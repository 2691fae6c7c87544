"""Turns rows into problems, and into saved responses with their gold answers."""

from branchwise.engine.data.columns.columns import Columns, header_names
from branchwise.engine.data.columns.problems import MAX_PROBLEMS, columns_used, parse_problems
from branchwise.engine.data.columns.responses import regrade
from branchwise.engine.data.columns.schema import Schema

__all__ = ["MAX_PROBLEMS", "Columns", "Schema", "columns_used", "header_names", "parse_problems", "regrade"]
