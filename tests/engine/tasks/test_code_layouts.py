"""The layouts that programming problems come in, from the file to the verdict."""

import base64
import csv
import json
import pickle
import shutil
import zlib

import pytest

from branchwise.engine import Code, InputError
from branchwise.engine.data.columns.programs import has_tests
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.data.readers.row import make_row
from branchwise.engine.tasks.code.suite import Suite

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not on the PATH")

TASK = Code(seconds=2)
ADD = "print(sum(map(int, input().split())))"
CASES = [{"input": "1 2\n", "output": "3\n"}, {"input": "40 51\n", "output": "91\n"}]


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def contest(**columns):
    return {"question_content": "Add them.", "public_test_cases": json.dumps(CASES[:1]), **columns}


def by_reference(solution, assertion, *inputs, **columns):
    row = {"prompt": f'"""\nWrite f.\n{assertion}\n"""\n', "entry_point": "f", "canonical_solution": solution}
    return row | {"assertion": assertion, "base_input": inputs[:1], "plus_input": inputs[1:], "atol": 0} | columns


# Each has a row, a right program, and one that passes only the first test. No question may show the 91.
LAYOUTS = {
    "LiveCodeBench": (contest(private_test_cases=json.dumps(CASES[1:])), ADD, "print(3)"),
    "LiveCodeBench, packed": (contest(private_test_cases=packed(json.dumps(CASES[1:]))), ADD, "print(3)"),
    "LiveCodeBench, a method": (
        contest(
            starter_code="class Solution:\n    def pad(self, xs: List[int], n: int) -> List[int]:\n        ",
            metadata='{"func_name": "pad"}',
            public_test_cases=json.dumps([{"input": "[1]\n2", "output": "[1, 2]"}]),
            private_test_cases=json.dumps([{"input": "[]\n91", "output": "[91]"}]),
        ),
        "class Solution:\n    def pad(self, xs: List[int], n):\n        print(n)\n        return deque([*xs, n])",
        "class Solution:\n    def pad(self, xs, n):\n        return [*xs, n] if xs else n",
    ),
    "APPS": (
        {"question": "Add them.", "input_output": '{"inputs": ["1 2", ["40 51"]], "outputs": ["3", ["91"]]}'},
        ADD,
        "print(3)",
    ),
    "APPS, a function": (
        {
            "question": "Add them.",
            "input_output": '{"fn_name": "f", "inputs": [[1, 2], [90, 1]], "outputs": [[3], [91]]}',
        },
        "def f(a, b): return a + b",
        "def f(a, b): return 3",
    ),
    "CodeContests": (
        {
            "description": "Add them.",
            "public_tests": {"input": ["1 2"], "output": ["3"]},
            "private_tests": {"input": [], "output": []},
            "generated_tests": {"input": ["40 51"], "output": ["91"]},
        },
        ADD,
        "print(3)",
    ),
    "a script": (
        {"prompt": "Add them.", "test": "for a, b in [(1, 2), (90, 1)]:\n    assert plus(a, b) == a + b"},
        "def plus(a, b): return a + b",
        "def plus(a, b): return 3",
    ),
    "HumanEval+, with numpy": (
        {
            "prompt": 'def half(x):\n    """Halves it."""\n',
            "entry_point": "half",
            "test": "import numpy as np\ndef check(f):\n    assert np.allclose([f(2), f(91)], [1, 45.5])",
        },
        "    return x / 2",
        "    return x // 2",
    ),
    "EvalPlus, tuples": (
        by_reference("def f(t): return t[1] + (t[0],)", "assert f((1, (2,))) == (2, 1)", [[1, [2]]], [[91, [5, 6]]]),
        "def f(t): return (*t[1], t[0])",
        "def f(t): return (t[1][0], t[0])",
    ),
    "EvalPlus, any order": (
        by_reference("def f(xs): return xs", "assert set(f([1])) == {1}", [[1]], [[2, 91]]),
        "def f(xs): return xs[::-1]",
        "def f(xs): return xs[:1]",
    ),
    "EvalPlus, truth": (
        by_reference("import re\ndef f(s): return re.match('a', s)", "assert f('a')", ["a"], ["91"]),
        "def f(s): return s[0] == 'a'",
        "def f(s): return True",
    ),
    "EvalPlus, complex numbers and floats": (
        by_reference("def f(z): return [abs(z)]", "assert f(1) == [1]", [1], ["(3+91j)"], atol=0.01),
        "def f(z): return [round(abs(z), 2)]",
        "def f(z): return [round(abs(z))]",
    ),
    "EvalPlus, infinity": (
        by_reference("def f(x): return min(x, 9)", "assert f(1) == 1", [1], [float("inf")]),
        "def f(x): return x if x < 9 else 9",
        "def f(x): return x",
    ),
    "EvalPlus, arguments that are changed": (
        by_reference("def f(xs): return xs.pop()", "assert f([1]) == 1", [[1]], [[2, 91]]),
        "def f(xs): return xs.pop()",
        "def f(xs): return xs[0]",
    ),
}


def load(folder, row, task=TASK):
    (folder / "rows.jsonl").write_text(json.dumps(row))
    return DataConfig(str(folder / "rows.jsonl")).load("all", task=task)[0]


def test_the_shared_layouts_are_graded_right(public_data):
    folder = public_data.parent / "cases/tasks/files"
    if not folder.exists():
        pytest.skip("there is no cases folder beside BRANCHWISE_TEST_DATA")
    for name, case in json.loads((folder / "expected.json").read_text()).items():
        (problem,) = DataConfig(str(folder / name)).load("all", task=Code())
        assert [part for part in case["question_contains"] if part not in problem.question] == [], name
        assert [part for part in case["question_omits"] if part in f"{problem.question}{problem.public}"] == [], name
        verdicts = [Code().is_correct(problem, case[side]) for side in ("right_response", "wrong_response")]
        assert verdicts == [True, False], name


@pytest.mark.parametrize("name", LAYOUTS)
def test_hidden_tests_decide_in_each_layout(tmp_path, name):
    row, right, wrong = LAYOUTS[name]
    problem = load(tmp_path, row)
    assert "91" not in f"{problem.question}{problem.public}"
    assert [TASK.is_correct(problem, program) for program in (right, wrong)] == [True, False]
    assert problem.public is None or TASK.passed_share(Suite.loads(problem.public), wrong) == 1


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_recognized_and_reads_the_same_from_a_table(tmp_path, name):
    row = json.loads(json.dumps(LAYOUTS[name][0]))
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(file, delimiter=";").writerows([[name.upper() for name in row], cells])
    assert has_tests(make_row("line 1", row))
    assert DataConfig(str(tmp_path / "rows.csv")).load("all", task=TASK) == [load(tmp_path, row)]


@pytest.mark.parametrize(
    "columns",
    [
        {"test": "Blood count (fasting)"},
        {"test": "assert your rights (politely)"},
        {"test": True, "tests": ["ECG", "MRI"]},
        {"input": "2 + 2", "output": "4"},
    ],
)
def test_a_columns_name_does_not_make_a_row_code(columns):
    assert not has_tests(make_row("line 1", {"question": "Which?", **columns}))


def test_the_question_says_how_the_program_is_run(tmp_path):
    stdin, method, script = (
        load(tmp_path, LAYOUTS[name][0]).question for name in ("LiveCodeBench", "LiveCodeBench, a method", "a script")
    )
    assert stdin == "Add them.\n\nRead standard input, and print to standard output.\n\nInput:\n1 2\nOutput:\n3"
    assert "def pad(self" in method
    assert script == "Add them.\nIt must define plus."


def test_stored_runs_of_mbpps_layout_keep_their_digest(tmp_path):
    problem = load(tmp_path, {"text": "Do.", "code": "f = abs", "test_list": ["assert f(1)", "assert f(2)"]})
    assert problem.question == "Do.\nIt must pass:\nassert f(1)"
    assert problem.answer == '{"tests": ["assert f(2)"], "setup": "", "preamble": ""}'


@pytest.mark.parametrize(
    ("program", "correct"),
    [
        ("a, b = open(0).read().split()\nprint(int(a) / int(b), ' ')\nprint('ok')\nexit()", True),
        ("if __name__ == '__main__':\n    input()\n    print('0.3333333\\r\\nok\\n')", True),
        (
            "import threading\nthreading.stack_size(2**30)\n"
            "threading.Thread(target=lambda: print(1 / len(input()), 'ok', sep='\\n')).start()",
            True,
        ),
        ("Read:\n```python\ns = input()\n```\nThen:\n```python\nprint(1 / len(s))\nprint('ok')\n```", True),
        ("```python\ndef f(s): return f'{1 / len(s)}\\nok'\nprint(f(input()))\n```\n```\nprint(f('x'))\n```", True),
        ("Here it is:\n\ns = input()\nprint(1 / len(s))\nprint('ok')\n\nIt's short.", True),
        ("print(0.333)\nprint('ok')", False),
        ("print(1 / 3, 'ok')", False),
        ("print(1 / 3)\nprint('ok')\nraise ValueError", False),
        ("while True: print('x' * 10**6)", False),
    ],
)
def test_a_script_runs_as_it_would_for_a_judge(tmp_path, program, correct):
    problem = load(tmp_path, {"question": "Divide.", "tests": [{"input": "1 3\n", "output": "0.333333333\nok\n"}]})
    assert TASK.is_correct(problem, program) == correct


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (contest(private_test_cases=packed(print)), "not one packed JSON text"),
        (contest(private_test_cases='[{"input": "1"}]'), "must give each input its output"),
        ({"question": "Add.", "input_output": '{"inputs": ["1"], "outputs": []}'}, "must give each input its output"),
        ({"question": "Add.", "input_output": '{"inputs": [], "outputs": []}'}, "has no test cases"),
        (by_reference("def f(x): return x", "", 1), "must list each call's arguments"),
        (by_reference("def g(x): return x", "", [1]), "does not define f"),
    ],
)
def test_a_malformed_row_is_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 1.*{message}"):
        load(tmp_path, row)


def test_a_reference_that_fails_stops_the_grading(tmp_path):
    problem = load(tmp_path, by_reference("def f(x): return 1 / x", "", [1], [0]))
    with pytest.raises(InputError, match=r"reference solution fails.*ZeroDivisionError"):
        TASK.is_correct(problem, "def f(x): return x")


def test_limits_leave_room_for_the_datas_own_solution(tmp_path):
    task, large = Code(memory_mb=64), "def f(x): return len(b'x' * 10**8) and x"
    row = {"text": "Do.", "test_list": ["assert f(1) == 1", "assert f(2) == 2"]}
    problems = [load(tmp_path, row | {"code": code}, task) for code in (large, "f = abs")]
    assert [task.is_correct(problem, large) for problem in problems] == [True, False]
