"""`export`: a run's or a record's solutions, printed as JSON rows for the TRL library."""

import logging

from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.export import export
from branchwise.flows.process.console import print_json

log = logging.getLogger(__name__)


def main(invocation: Invocation) -> None:
    arguments, count = invocation.arguments, 0
    for row in export(arguments.run, arguments.format, arguments.test):
        print_json(row)
        count += 1
    log.info("Rows: %d", count)
