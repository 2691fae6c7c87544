"""Runs a job, which it reads from the file descriptor that its argument names, and reports on standard error.

The verdict carries a secret and is written last, so a program that exits early, or prints one, has not passed.
"""

import json
import os
import site
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

from .limits import apply_limits
from .values import check_against_reference
from .wildcards import run_guarded


def main() -> None:
    with os.fdopen(int(sys.argv.pop()), "rb") as file:
        job = json.load(file)
    report, write, end = os.dup(2), os.write, os._exit
    apply_limits(job["seconds"], job["memory_mb"])
    site.setquit()  # for `exit()`
    os.dup2(nowhere := os.open(os.devnull, os.O_RDWR), 2)
    write(report, b"started\n")
    if job["mode"] == "script":  # it ends as any script does, after its threads and with its output flushed
        _load("__main__", job["programs"])
        return
    output = os.dup(1)
    os.dup2(nowhere, 1)
    arguments = json.load(sys.stdin) if job["mode"] == "call" else None
    names = _load("solution", job["programs"])
    if arguments is not None:
        name = job["function"]
        function = getattr(names["Solution"](), name) if hasattr(names.get("Solution"), name) else names[name]
        with os.fdopen(output, "w") as file:
            file.write(json.dumps(function(*arguments), default=_plain))
    else:
        write(report, f"{job['secret']} {json.dumps(_test(job, names))}\n".encode())
    end(0)  # without waiting for the program's threads


def _load(name: str, programs: list[str]) -> dict[str, Any]:
    """Runs the first program that compiles as the module `name`, and returns its globals."""
    try:
        code = compile(programs[0], "solution.py", "exec")
    except SyntaxError:
        return _load(name, programs[1:])
    sys.modules[name] = module = types.ModuleType(name)
    exec(code, vars(module))
    return vars(module)


def _test(job: dict[str, Any], names: dict[str, Any]) -> dict[str, Any]:
    """Counts the tests that pass, and keeps the first error, whose type may show that the program is not to blame."""
    tests: list[Callable[[], None]] = [partial(run_guarded, test, names) for test in job["tests"]]
    if job["inputs"]:
        tests.append(partial(check_against_reference, job, names))
    passed, errors = 0, []
    try:
        exec(compile(job["setup"], "tests.py", "exec"), names)
    except Exception as error:
        tests, errors = [], [_describe(error)]
    for test in tests:
        try:
            test()
            passed += 1
        except Exception as error:
            errors.append(_describe(error))
    return {"passed": passed, **(errors[0] if errors else {})}


def _describe(error: Exception) -> dict[str, Any]:
    return {
        "error": f"{type(error).__name__}: {error}"[:250],
        "needs_more": isinstance(error, ImportError | OSError),
    }


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)


if __name__ == "__main__":
    main()
