"""Runs a model's program under bubblewrap: no network, no other process, none of our files or environment."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from branchwise.engine.errors import InputError
from branchwise.engine.tasks.code.seccomp import no_processes
from branchwise.engine.tasks.code.suite import Suite

_SCRATCH_BYTES = 2**26
_PATIENCE = 3  # times its processor seconds on the clock, so that a busy machine changes no verdict
_REMEDY = "Install bubblewrap, and allow user namespaces. Or, at your own risk, set task.unsafe_no_sandbox=true."
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

_places = threading.BoundedSemaphore(os.cpu_count() or 1)


@dataclass(frozen=True)
class Sandbox:
    seconds: int
    memory_mb: int
    site_packages: bool
    isolated: bool

    def check(self) -> None:
        if self.run([""], Suite(["import math"])) != 1:
            raise InputError("An empty program fails in the sandbox. Raise task.memory_mb or task.seconds.")

    def run(self, programs: Sequence[str], suite: Suite) -> int:
        """Counts the tests that the first program which compiles passes. Raises if the sandbox itself fails."""
        packages = sysconfig.get_path("purelib")
        job = {"programs": programs, "setup": suite.setup, "tests": suite.tests, "secret": secrets.token_hex()}
        job |= {"path": ["/packages" if self.isolated else packages] * self.site_packages}
        output = self._execute(json.dumps(job | vars(self)).encode(), packages)
        if "started\n" not in output:
            raise InputError(f"The sandbox does not start: {output.strip()[-300:]!r}. {_REMEDY}")
        verdict = re.search(rf"{job['secret']} (\d+)\n", output)
        return int(verdict[1]) if verdict else 0

    def _execute(self, job: bytes, packages: str) -> str:
        runner = (resources.files(__package__) / "runner.py").read_text(encoding="utf-8")
        python = Path(sys.executable).resolve()
        with _places, TemporaryFile() as output, TemporaryFile() as rules, TemporaryDirectory() as folder:
            start = [str(python)]
            if self.isolated:
                os.pwrite(rules.fileno(), no_processes(), 0)
                start = self._bubblewrap(python, packages, rules.fileno())
            with subprocess.Popen(
                [*start, "-S", "-P", "-B", "-c", runner],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=_ENVIRONMENT,
                pass_fds=[rules.fileno()],
                start_new_session=True,
            ) as process:
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(job, _PATIENCE * self.seconds)
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
            return os.pread(output.fileno(), 4096, 0).decode(errors="replace")

    def _bubblewrap(self, python: Path, packages: str, rules: int) -> list[str]:
        """Mounts the interpreter at /python, since it may be installed in a home folder."""
        if (bwrap := shutil.which("bwrap")) is None:
            raise InputError(f"A model's code runs only in a sandbox, and bwrap is not on the PATH. {_REMEDY}")
        mounts = {name: name for name in ("/usr", "/lib", "/lib64", "/etc/ld.so.cache")}
        mounts |= {f"/python/{name}": f"{sys.base_prefix}/{name}" for name in ("lib", "lib64")}
        mounts |= {"/python/bin/python": str(python)} | ({"/packages": packages} if self.site_packages else {})
        return [
            *(bwrap, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--seccomp", str(rules)),
            *(word for inside, outside in mounts.items() for word in ("--ro-bind-try", outside, inside)),
            *("--dev", "/dev", "--remount-ro", "/dev", "--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp"),
            *("--remount-ro", "/", "--chdir", "/tmp", "--setenv", "LD_LIBRARY_PATH", "/python/lib"),
            "/python/bin/python",
        ]
