"""What runs when. `conf/schedule/default.yaml` says what each field means."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from branchwise.engine.errors import InputError
from branchwise.flows.process.home import home


@dataclass(frozen=True)
class ScheduledJob:
    flow: Literal["evaluate", "retrain", "tune"]
    cron: str
    timezone: str = "UTC"
    overrides: tuple[str, ...] = ()
    baseline: str | None = None


@dataclass(frozen=True)
class ScheduleConfig:
    port: int
    jobs: dict[str, ScheduledJob | None]
    work_pool: str | None = None

    def __post_init__(self) -> None:
        if not 0 < self.port < 2**16:
            raise InputError(f"schedule.port must be from 1 to 65535, not {self.port}.")
        for name in self.jobs:
            require_job_name(name)


def require_job_name(name: str) -> None:
    """Refuses a name that is not safe in file names and MLflow's filters."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name):
        raise InputError(f"A scheduled job's name takes up to 100 letters, digits, '_' and '-', not {name!r}.")


def job_file(name: str) -> Path:
    require_job_name(name)
    return home() / "schedules" / f"{name}.json"
