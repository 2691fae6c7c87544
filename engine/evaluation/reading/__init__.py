"""Turns rows into problems, and into saved responses with their gold answers."""

from branchwise.engine.evaluation.reading.columns import Columns, header_names
from branchwise.engine.evaluation.reading.problems import MAX_PROBLEMS, columns_used, parse_problems
from branchwise.engine.evaluation.reading.responses import regrade

__all__ = ["MAX_PROBLEMS", "Columns", "columns_used", "header_names", "parse_problems", "regrade"]
