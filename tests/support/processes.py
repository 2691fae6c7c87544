"""The command, in a process and a home of its own."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import psutil


def start(home, *arguments, output="out", program=(sys.executable, "-m", "branchwise.flows"), **variables):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PREFECT_", "MLFLOW_"))}
    command = [*program, *arguments, f"output={output}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        command, cwd=home.parent, env=environment | variables | {"BRANCHWISE_HOME": str(home)}, **pipes
    )


def processes_using(home):
    processes = psutil.process_iter(["environ"])
    return [process for process in processes if (process.info["environ"] or {}).get("BRANCHWISE_HOME") == str(home)]


def journal_size(path):
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as journal:
        return journal.execute("SELECT COUNT(*) FROM entries").fetchone()[0]
    return 0
