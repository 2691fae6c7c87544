"""Programs, in the real sandbox."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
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
        ("def f(x):\n    return x * x", False),
        ("I cannot.", False),
        (f"<think>```python\n{RIGHT}```", False),
    ],
)
def test_the_program_is_taken_out_of_a_reply(response, correct):
    assert TASK.is_correct(PROBLEM, response) == correct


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
    task = Code(public_tests=0, seconds=120)  # the solution to 123 takes about 10 s on a slow core
    problems = DataConfig(str(public_data / "mbpp/mbpp.jsonl")).load("all", task=task)
    with ThreadPoolExecutor(2) as pool:
        verdicts = list(pool.map(lambda problem: task.is_correct(problem, problem.row["code"]), problems))
    assert (len(problems), len(Suite.loads(problems[0].answer).tests)) == (974, 3)
    assert [problem.id for problem, passed in zip(problems, verdicts, strict=True) if not passed] == []
