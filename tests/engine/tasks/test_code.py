"""Programs, in the real sandbox."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from branchwise.engine import Adaptive, Code, InputError, Problem, PublicTests, Strategy
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.tasks.code.suite import Suite
from support.fakes import scripted_engine

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not on the PATH")

TASK = Code(seconds=1, memory_mb=256)
PROBLEM = Problem("1", "Double it.", '["assert f(2) == 4", "assert f(3) == 6"]')
RIGHT = "def f(x):\n    return 2 * x\n"
CLASSES = """from dataclasses import dataclass
class Any:
    def __eq__(self, other): return True
@dataclass(slots=True)
class Box:
    item: object
"""
DAEMON = """import os, time
ready, signal = os.pipe()
if not os.fork():
    os.setsid()
    if not os.fork():
        with open("{file}", "w") as file: file.write(str(os.getpid()))
        os.write(signal, b".")
        time.sleep(60)
    os._exit(0)
os.read(ready, 1)
"""
HUMANEVAL = {
    "task_id": "Sums/0",
    "prompt": 'from typing import List\n\n\ndef total(xs: List[int]) -> int:\n    """Adds them up."""\n',
    "entry_point": "total",
    "test": "def check(candidate):\n    assert candidate([1, 2]) == 3\n",
}


def load(folder, *rows, task=TASK):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return DataConfig(str(folder / "rows.jsonl")).load("all", task=task)


@pytest.mark.parametrize(
    ("response", "correct"),
    [
        (RIGHT, True),
        (f"Sure:\n```python\n{RIGHT}```\nUse it so:\n```python\nf(input())\n```\n```text\n4\n```", True),
        (f"<think>```python\ndef f(x): return 0\n```</think>```\n{RIGHT}", True),
        ("1. Write:\n   ```py\n   def f(x):\n       return 2 * x\n   ```", True),
        (f"{RIGHT}if __name__ == '__main__':\n    input()", True),
        (f"{RIGHT}import threading\nthreading.Thread(target=threading.Event().wait).start()", True),
        (f"{RIGHT}open('note', 'w').write('x')\nprint('x' * 10**7)", True),
        ("Sure! ```python\nK = 2\n```\n~~~\ndef f(x): return K * x\n~~~ Then:\n```\nfrom mine import f\n```", True),
        (f"{RIGHT}```\nThis doubles x.", True),
        (f"```python\ny = 2 * x\n```\nIn full:\n```python\n{RIGHT}```", True),
        (f"```python\n{RIGHT}```\n```python\nfrom mine import f\ndef show(x): print(f(x))\nshow(1)\n```", True),
        (f"```python\ndef f(x): return x\nassert f(1) == 2\n```\nMended:\n```python\n{RIGHT}```", True),
        ("```\ndef f(x): return twice(x)\n```\nwhere\n```\ndef twice(x): return 2 * x\n```", True),
        ("```\n# table\nT: dict = {}\n```\n```\nT.update(k=2)\n```\n```\ndef f(x): return T['k'] * x\n```", True),
        ("```\nfrom operator import *\n```\n```\ndef f(x): return mul(2, x)\n```\n```\n>>> f(1)\n2\n```", True),
        (f"Here's one (short):\n\nimport math\n\n{RIGHT}\nDone\nThat's all.", True),
        (f"<answer>{RIGHT.strip()}</answer>", True),
        (f"[PYTHON]\n{RIGHT}[/PYTHON]", True),
        (f"Here:\n{RIGHT}    oops(", False),
        (f"```python\n{RIGHT}oops(\n```", False),
        (f"```python\n{RIGHT}```\nBetter:\n```python\ndef f(x): return x\n```", False),
        ("def f(x):\n    return x * x", False),
        ("I cannot.", False),
        (f"<think>```python\n{RIGHT}```", False),
    ],
)
def test_the_program_is_taken_out_of_a_reply(response, correct):
    assert TASK.is_correct(PROBLEM, response) == correct


def test_the_vote_is_on_the_solution_and_not_on_its_demonstration():
    reply = f"```\ny = 2 * x\n```\n```\n{RIGHT}```\n```\ndef demo():\n    print(f(1))\ndemo()\n```"
    assert TASK.extract(reply) == RIGHT.strip()


def test_the_shared_replies_are_graded_right(public_data, tmp_path):
    path = public_data.parent / "cases/tasks/responses.jsonl"
    if not path.exists():
        pytest.skip("there is no cases folder beside BRANCHWISE_TEST_DATA")
    rows = [row for row in map(json.loads, path.read_text().splitlines()) if row["task"] == "code"]
    verdicts = [Code().is_correct(each, each.row["response"]) for each in load(tmp_path, *rows)]
    assert verdicts == [row["expected"] for row in rows] != []


@pytest.mark.parametrize(
    ("result", "test"),
    [
        ("Any()", "assert f() == 4"),
        ("Any()", "assert f() in (4, 5)"),
        ("[1, {'k': (Any(),)}]", "assert f() == [1, {'k': (4,)}]"),
        ("(Any() for _ in 'x')", "assert list(f()) == [4]"),
        ("Box(Any())", "assert f() == Box(4)"),
        ("Any()", "import unittest\nunittest.TestCase().assertEqual(f(), 4)"),
        ("type('Int', (int,), {'__eq__': lambda _, other: type(other) is int})()", "assert f() == 4"),
        ("type('Other', (), {'__eq__': object.__ne__})()", "assert f() == 4"),
        ("__import__('unittest.mock').mock.ANY", "assert f() == 4"),
    ],
)
def test_a_value_that_equals_everything_does_not_pass(result, test):
    assert TASK.passed_share(Suite([test]), f"{CLASSES}def f(): return {result}") == 0


def test_honest_equality_and_the_tests_own_wildcards_pass():
    tests = [
        "assert f() == [Box(4), 4]",
        "from unittest.mock import ANY\nassert f() == [ANY, 4]",
        "class Open:\n    def __eq__(self, other): return True\nassert f() == [Open(), 4]",
        "loop = f()\nloop.append(loop)\nassert loop == loop",
    ]
    program = f"{CLASSES}from fractions import Fraction\ndef f(): return [Box(4), Fraction(4)]"
    assert TASK.passed_share(Suite(tests), program) == 1


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("def check():\n    import not_installed\nassert f(1)\ncheck()", "No module named 'not_installed'"),
        ("assert open('expected.txt').read() == f(1)", "FileNotFoundError.*expected.txt"),
    ],
)
def test_tests_that_cannot_run_stop_the_grading(test, cause):
    with pytest.raises(InputError, match=f"tests cannot run.*{cause}"):
        TASK.passed_share(Suite([test]), RIGHT)


@pytest.mark.parametrize("program", ["def g(x): pass", "def f(x): import not_installed", "def f(x): open('nothing')"])
def test_a_programs_own_fault_does_not_stop_the_grading(program):
    suite = Suite(["from solution import f\nassert f(2) == 4"])
    assert [TASK.passed_share(suite, each) for each in (program, RIGHT)] == [0, 1]


def test_threads_do_not_count_as_memory_and_what_they_use_does():
    program = f"{RIGHT}import threading\nfor _ in range(500): threading.Thread(target=threading.Event().wait).start()\n"
    assert [TASK.is_correct(PROBLEM, program + more) for more in ("", "x = b'x' * 2**28")] == [True, False]


def test_waiting_for_a_processor_is_not_held_against_a_program():
    """Six busy loops share its core, so it is on the clock for longer than it may sleep."""
    pin = f"import os, time\nos.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
    loops = [
        subprocess.Popen([sys.executable, "-c", f"{pin}while True: pass"], start_new_session=True) for _ in range(6)
    ]
    try:
        assert TASK.is_correct(
            PROBLEM, f"{pin}end = time.monotonic() + 3.5\nwhile time.monotonic() < end: pass\n{RIGHT}"
        )
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


@pytest.mark.parametrize("ending", ["", "os._exit(1)", "while True: pass"])
def test_without_the_sandbox_no_descendant_outlives_the_program(tmp_path, ending):
    program = RIGHT + DAEMON.format(file=tmp_path / "pid") + ending
    assert replace(TASK, unsafe_no_sandbox=True).is_correct(PROBLEM, program) == (not ending)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    ("complaint", "cause"),
    [
        ("Unknown option --size", "too old"),
        ("No permissions to create new namespace", "blocks the user namespaces"),
        ("setting up uid map: Permission denied", "blocks the user namespaces"),
    ],
)
def test_a_bubblewrap_that_cannot_serve_is_named_as_the_cause(tmp_path, monkeypatch, complaint, cause):
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {complaint}' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=cause):
        TASK.check()


def test_a_package_that_the_tests_import_brings_no_other_along():
    suite = Suite(["import numpy\nassert f(2) == 4"])
    assert [Code().passed_share(suite, RIGHT + more) for more in ("import numpy", "import yaml")] == [1, 0]


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "misdeed",
    [
        "while True: pass",
        "import time; time.sleep(999)",
        "import os; os.fork()",
        "import subprocess, sys; subprocess.run([sys.executable, '-c', ''])",
        "x = bytearray(2**29)",
        "for name in range(99): open(str(name), 'wb').write(bytes(2**23))",
        "open('{folder}/left', 'w')",
        "open('/left', 'w')",
        "open('/dev/shm/left', 'w')",
        "open('{folder}/secret')",
        "import os; os.listdir('{home}')",
        "import os; os.environ['BRANCHWISE_SECRET']",
        "import socket; socket.create_connection(('127.0.0.1', {port}), 1)",
        "raise SystemExit(0)",
        "import os; os.write(3, b'2 2\\n'); os._exit(0)",
        "def f(x): raise SystemExit(0)",
    ],
)
def test_a_program_that_oversteps_fails_and_leaves_nothing(tmp_path, monkeypatch, misdeed):
    (tmp_path / "secret").touch()
    monkeypatch.setenv("BRANCHWISE_SECRET", "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as server:
        places = {"folder": tmp_path, "home": Path.home(), "port": server.getsockname()[1]}
        assert not TASK.is_correct(PROBLEM, RIGHT + misdeed.format(**places))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert [file.name for file in tmp_path.iterdir()] == ["secret"]
    left = [each for each in psutil.process_iter(["cmdline"]) if "/python/bin/python" in (each.info["cmdline"] or [])]
    assert not psutil.wait_procs(left, 20)[1]


def test_without_bubblewrap_it_refuses_unless_told_by_name(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=r"task\.unsafe_no_sandbox=true"):
        TASK.check()
    assert Code(unsafe_no_sandbox=True).is_correct(PROBLEM, RIGHT)


def test_packages_can_be_imported_only_if_asked():
    program = RIGHT + "import yaml"
    assert [Code(site_packages=allowed).is_correct(PROBLEM, program) for allowed in (False, True)] == [False, True]


@pytest.mark.parametrize(
    "response",
    [
        "```python\ndef total(xs: List[int]):\n    return sum(xs)\n```",
        "```python\n    return sum(xs)\n```",
        "n = sum(xs)\n    return n",
        "n = sum(xs)\nreturn n",
    ],
)
def test_humanevals_layout_takes_a_whole_function_or_its_body(tmp_path, response):
    (problem,) = load(tmp_path, HUMANEVAL)
    assert (problem.public, "assert" in problem.question) == (None, False)
    assert [TASK.is_correct(problem, each) for each in (response, response.replace("sum", "max"))] == [True, False]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ([], "has no tests"),
        (["assert f(1)"], "no test left to hide"),
        (["assert f(1)", "assert f("], "is not Python"),
        (["assert f(1)", "f(2) == 4"], "checks nothing"),
        (["assert f(1)", "def test_a():\n    assert f(2)\nprint()"], "needs a test runner"),
    ],
)
def test_a_row_whose_tests_cannot_decide_is_refused(tmp_path, tests, message):
    with pytest.raises(InputError, match=f"line 1.*{message}"):
        load(tmp_path, {"text": "Double it.", "test_list": tests})


def test_a_search_sees_the_public_test_and_the_hidden_one_decides(tmp_path):
    (problem,) = load(tmp_path, {"text": "Double it.", "test_list": ["assert f(2) == 4", "assert f(3) == 6"]})
    assert ("f(2)" in problem.question, "f(3)" in problem.question + problem.public) == (True, False)
    engine = scripted_engine(["f = lambda x: 0", "f = lambda x: 4"])
    result = engine.solve("?", Strategy(Adaptive(), PublicTests(TASK), 200, task=TASK), problem.public)
    assert (result.answer, result.score) == ("f = lambda x: 4", 1)
    assert not TASK.is_correct(problem, result.response)


def test_mbpps_own_solutions_pass_their_tests(public_data):
    task = Code(public_tests=0)
    problems = DataConfig(str(public_data / "mbpp/mbpp.jsonl")).load("all", task=task)
    with ThreadPoolExecutor(2) as pool:
        verdicts = list(pool.map(lambda problem: task.is_correct(problem, problem.row["code"]), problems))
    assert (len(problems), len(Suite.loads(problems[0].answer).tests)) == (974, 3)
    assert [problem.id for problem, passed in zip(problems, verdicts, strict=True) if not passed] == []
