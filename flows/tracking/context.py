"""Where a run took place: who started it, from which commit, and how loaded the machine was."""

import getpass
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mlflow.environment_variables import MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING
from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

from branchwise.flows.tracking.connection import is_unavailable, tracking_uri
from branchwise.flows.tracking.tracker import PENDING, Tracker


def origin_tags() -> dict[str, str]:
    """The commit is that of the current folder, where the user's configs and code are."""
    tags = {"mlflow.source.name": "branchwise", "mlflow.source.type": "LOCAL"}
    with suppress(OSError, KeyError):  # a container's user may have no name
        tags["mlflow.user"] = getpass.getuser()
    with suppress(OSError, subprocess.SubprocessError):
        found = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True, timeout=10)
        tags["mlflow.source.git.commit"] = found.stdout.strip()
    return tags


@contextmanager
def logging_system_metrics(tracker: Tracker) -> Iterator[None]:
    """MLflow's monitor writes directly to the store, so its samples are the one thing that an outage loses."""
    switch = MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING
    if PENDING.fullmatch(tracker.run_id) or is_unavailable() or (switch.defined and not switch.get()):
        yield
        return
    monitor, started = SystemMetricsMonitor(tracker.run_id, tracking_uri=tracking_uri()), time.monotonic()
    monitor.start()
    try:
        yield
        if time.monotonic() - started < monitor.sampling_interval:  # too short for the monitor to have logged any
            monitor.collect_metrics()
            tracker.log_metrics(monitor.aggregate_metrics(), prefix="system/")
    finally:
        threading.Thread(target=monitor.finish, daemon=True).start()  # it waits for the store, which may hang
