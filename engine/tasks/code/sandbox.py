"""Runs a model's program under bubblewrap: no network, no other process, none of our files or environment."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, NamedTuple

from branchwise.engine.errors import InputError
from branchwise.engine.tasks.code.packages import locate
from branchwise.engine.tasks.code.seccomp import no_processes

_HERE = Path(__file__).resolve().parent
_HARNESS = "_harness"
_SCRATCH_BYTES = 2**26
_UNSAFE = "Or, at your own risk, set task.unsafe_no_sandbox=true."
_CAUSES = {  # by what bubblewrap says
    "Unknown option": "This bubblewrap is too old. Install version 0.7 or later.",
    "setuid": "This bubblewrap is setuid, and so cannot limit a program's files. Install one that is not.",
    "namespace|uid map|loopback|Permission denied|Operation not permitted|slave": (
        "This machine blocks the user namespaces that bubblewrap needs. Allow them: in Docker, by its seccomp and "
        "AppArmor profiles; on Ubuntu, by an AppArmor profile for bwrap; elsewhere, by sysctl user.max_user_namespaces."
    ),
}
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "PYTHONINTMAXSTRDIGITS": "0",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # or each thread reserves 64 MiB more
}

_places = threading.BoundedSemaphore(os.cpu_count() or 1)


class Run(NamedTuple):
    succeeded: bool  # it exited with 0, within its limits
    seconds: float
    memory_mb: float
    output: str
    passed: int = 0
    error: str = ""  # of the first test that failed
    needs_more: bool = False  # that error is a missing module, file or network


@dataclass(frozen=True)
class Sandbox:
    seconds: int
    memory_mb: int
    site_packages: bool
    isolated: bool

    def run(self, job: dict[str, Any], modules: Collection[str] = (), stdin: str = "") -> Run:
        """Gives the harness a job, and the packages that provide `modules`. Raises if the sandbox itself fails."""
        secret = secrets.token_hex()
        packages = {_HARNESS: str(_HERE / "harness")} | ({} if self.site_packages else locate(modules))
        with _places, ExitStack() as stack:

            def file(content: bytes = b"") -> int:
                descriptor = stack.enter_context(TemporaryFile()).fileno()
                os.pwrite(descriptor, content, 0)
                return descriptor

            folder = stack.enter_context(TemporaryDirectory())
            request, output, report = file(json.dumps(job | vars(self) | {"secret": secret}).encode()), file(), file()
            rules = [file(no_processes())] if self.isolated else []
            start = self._bubblewrap(packages, *rules) if self.isolated else self._bare(packages, folder)
            supervisor = [sys.executable, "-S", "-P", "-B", _HERE / "supervisor.py"]
            settings = [os.getpid(), output, self.seconds, self.memory_mb]
            with subprocess.Popen(
                list(map(str, [*supervisor, *settings, *start, "-S", "-P", "-B", "-m", _HARNESS, request])),
                stdin=file(stdin.encode(errors="replace")),
                stdout=subprocess.PIPE,
                stderr=report,
                cwd=folder,
                env=_ENVIRONMENT | {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ},
                pass_fds=[request, output, *rules],
                start_new_session=True,
            ) as process:
                try:
                    succeeded, seconds, memory_mb = map(float, (process.communicate()[0] or b"0 0 0").split())
                finally:
                    process.terminate()
            said = os.pread(report, 4096, 0).decode(errors="replace")
            printed = os.pread(output, os.fstat(output).st_size, 0).decode(errors="replace")
        if "started\n" not in said:
            cause = next((cause for sign, cause in _CAUSES.items() if re.search(sign, said)), None)
            remedy = f"{cause} {_UNSAFE}" if cause and self.isolated else "If it has no room, raise task.memory_mb."
            raise InputError(f"The sandbox does not start: {said.strip()[-300:]!r}. {remedy}")
        verdict = re.search(rf"{secret} (.*)\n", said) if succeeded else None
        return Run(bool(succeeded), seconds, memory_mb, printed, **(json.loads(verdict[1]) if verdict else {}))

    def _bare(self, packages: dict[str, str], folder: str) -> Sequence[str]:
        links = Path(folder, ".packages")
        links.mkdir()
        for name, path in packages.items():
            (links / name).symlink_to(path)
        paths = [str(links), *[sysconfig.get_path("purelib")] * self.site_packages]
        return ["/usr/bin/env", f"PYTHONPATH={os.pathsep.join(paths)}", sys.executable]

    def _bubblewrap(self, packages: dict[str, str], rules: int) -> Sequence[str]:
        """Mounts the interpreter at /python, since it may be installed in a home folder."""
        if (bwrap := shutil.which("bwrap")) is None:
            raise InputError(
                f"A model's code runs only in a sandbox, and bwrap is not on the PATH. Install bubblewrap. {_UNSAFE}"
            )
        mounts = {name: name for name in ("/usr", "/lib", "/lib64", "/etc/ld.so.cache")}
        mounts |= {f"/python/{name}": f"{sys.base_prefix}/{name}" for name in ("lib", "lib64")}
        mounts |= {"/python/bin/python": str(Path(sys.executable).resolve())}
        mounts |= {f"/packages/{name}": path for name, path in packages.items()}
        mounts |= {"/site-packages": sysconfig.get_path("purelib")} if self.site_packages else {}
        return [
            *(bwrap, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--seccomp", str(rules)),
            *(word for inside, outside in mounts.items() for word in ("--ro-bind-try", outside, inside)),
            *("--dev", "/dev", "--remount-ro", "/dev", "--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp"),
            *("--remount-ro", "/", "--chdir", "/tmp", "--setenv", "LD_LIBRARY_PATH", "/python/lib"),
            *("--setenv", "PYTHONPATH", "/packages:/site-packages", "/python/bin/python"),
        ]
