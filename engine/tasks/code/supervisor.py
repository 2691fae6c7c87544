"""Runs a command, holds it and its descendants to their limits, and leaves none of them behind.

It is a script with the standard library alone. It is a process of its own so that it can adopt orphans, whatever
session they have started, and so that it outlives a Branchwise that is killed.
"""

import ctypes
import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

_PATIENCE = 3  # times its processor seconds, asleep or blocked
_POLL_SECONDS = 0.02
_MOST_THREADS = 4096
_PR_SET_CHILD_SUBREAPER = 36
_STATE, _PARENT, _TIMES, _THREADS, _PAGES = 0, 1, slice(11, 15), 17, 21  # in /proc/PID/stat, after the name


class Descendants:
    """Finds them in /proc, and remembers which processes are not among them, so as to read each of those only once."""

    def __init__(self) -> None:
        self._own = str(os.getpid())
        self._others = set(os.listdir("/proc")) - {self._own}  # noqa: PTH208

    def stats(self) -> dict[str, list[str]]:
        present = set(os.listdir("/proc"))  # noqa: PTH208
        self._others &= present
        new = {pid: stat for pid in present - self._others if pid.isdigit() and (stat := _stat(f"/proc/{pid}"))}
        self._others |= {pid for pid, stat in new.items() if stat[_PARENT] in self._others} - {self._own}
        found: dict[str, list[str]] = {}
        parents = {self._own}
        while children := {pid: stat for pid, stat in new.items() if stat[_PARENT] in parents and pid not in found}:
            found |= children
            parents = set(children)
        return found

    def kill(self) -> None:
        with suppress(ChildProcessError):
            while True:
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
                for pid in self.stats():
                    with suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
                signal.sigtimedwait([signal.SIGCHLD], _POLL_SECONDS)


def main() -> None:
    """Prints whether the command succeeded within its limits, its processor seconds, and its peak memory in MiB."""
    owner, output, seconds, memory_mb = map(int, sys.argv[1:5])
    command = sys.argv[5:]
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGTERM])
    descendants = Descendants()
    actions = [(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_CLOSE, output)]
    child = os.posix_spawn(command[0], command, os.environ, file_actions=actions, setsid=True, setsigmask=())
    try:
        succeeded = _watch(child, descendants, owner, seconds, memory_mb)
    finally:
        descendants.kill()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_mb = usage.ru_maxrss / 1024
    print(int(succeeded and peak_mb <= memory_mb), usage.ru_utime + usage.ru_stime, peak_mb)


def _watch(child: int, descendants: Descendants, owner: int, seconds: int, memory_mb: int) -> bool:
    """Time spent waiting for a processor or a disk counts for nothing, so a busy machine changes no verdict."""
    asleep = 0.0
    while os.getppid() == owner:
        woken = signal.sigtimedwait([signal.SIGCHLD, signal.SIGTERM], _POLL_SECONDS)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended or (woken and woken.si_signo == signal.SIGTERM):
            return bool(ended) and status == 0
        stats = descendants.stats()
        if not woken and not any(map(_is_busy, stats)):
            asleep += _POLL_SECONDS
        ticks = sum(int(time) for stat in stats.values() for time in stat[_TIMES])
        pages, threads = (sum(int(stat[field]) for stat in stats.values()) for field in (_PAGES, _THREADS))
        if (
            asleep > _PATIENCE * seconds
            or ticks > (seconds + 1) * os.sysconf("SC_CLK_TCK")
            or pages * resource.getpagesize() > memory_mb * 2**20
            or threads > _MOST_THREADS
        ):
            break
    return False


def _is_busy(pid: str) -> bool:
    with suppress(OSError):
        return any(stat[_STATE] in "RD" for task in Path(f"/proc/{pid}/task").iterdir() if (stat := _stat(str(task))))
    return False


def _stat(folder: str) -> list[str] | None:
    """Returns None for a process that has ended."""
    with suppress(OSError):
        return Path(folder, "stat").read_bytes().rpartition(b")")[2].decode().split()
    return None


if __name__ == "__main__":
    main()
