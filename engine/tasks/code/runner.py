"""Runs inside the sandbox, with the standard library alone: a job on standard input, and a verdict on standard output.

The verdict carries a secret and is written last, so a program that exits early, or prints one, has not passed.
"""

import json
import os
import resource
import sys
import types

_FILE_BYTES, _OPEN_FILES = 2**24, 64


def main() -> None:
    job = json.load(sys.stdin)
    verdict, write, end = os.dup(1), os.write, os._exit
    limits = {
        resource.RLIMIT_CPU: job["seconds"],
        resource.RLIMIT_AS: job["memory_mb"] * 2**20,
        resource.RLIMIT_FSIZE: _FILE_BYTES,
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    sys.path += job["path"]
    write(verdict, b"started\n")
    sys.modules["solution"] = module = types.ModuleType("solution")
    exec(_first_that_compiles(job["programs"]), vars(module))
    exec(job["setup"], vars(module))
    passed = 0
    for test in job["tests"]:
        try:
            exec(test, vars(module))
        except Exception:
            continue
        passed += 1
    write(verdict, f"{job['secret']} {passed}\n".encode())
    end(0)  # without waiting for the program's threads


def _first_that_compiles(programs: list[str]) -> types.CodeType:
    try:
        return compile(programs[0], "solution.py", "exec")
    except SyntaxError:
        return _first_that_compiles(programs[1:])


if __name__ == "__main__":
    main()
