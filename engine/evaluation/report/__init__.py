"""`report.html`: accuracy against compute, a table and a tree explorer, in one file that needs no network."""

from branchwise.engine.evaluation.report.document import REPORT, write_report
from branchwise.engine.evaluation.report.source import Source, paired

__all__ = ["REPORT", "Source", "paired", "write_report"]
