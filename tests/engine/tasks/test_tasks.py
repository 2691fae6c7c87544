import asyncio
import json

import pytest

from branchwise.engine import BestOfN, Choice, InputError, Math, Problem, Strategy, Task, Text, Verifier
from branchwise.engine.tasks.grading import OwnTask, WithGrader, grade
from support.fakes import scripted_engine

QUESTION = "Which?\nA. Paris\nB. Rome\nC. 12"


@pytest.mark.parametrize(
    ("gold", "response", "correct"),
    [
        ("B", "The answer is (b).", True),
        ("B", "The answer is Rome.", True),
        ("B", "The answer is Paris.", False),
        ("C", "So 3 * 4 = 12.", True),
        ("B", "The answer is A or B.", False),
        ("C", "It must be B, as 3 * 4 = 12.", False),
        ("A, C", "The answer is C and A.", True),
        ("A", "The answer is A and C.", False),
        ("B", "<think>The answer is B.", False),
    ],
)
def test_choice(gold, response, correct):
    assert Choice().is_correct(Problem("1", QUESTION, gold), response) == correct


@pytest.mark.parametrize(
    ("gold", "response", "correct"),
    [
        ("SELECT a FROM t LIMIT 1", "Use this:\n```sql\nselect a\nfrom t limit 1;\n```\nIt gives 3 rows.", True),
        ("SELECT a FROM t LIMIT 1", "SELECT b FROM t LIMIT 1", False),
        ('{"a": 1, "b": [2]}', '<think>{"a": 2}</think>```json\n{"b":[2],"a":1}\n```', True),
        ('{"a": "x"}', '{"a": "X"}', False),
        ("negative", "It is rude.\n\n**Answer:** **Negative**.", True),
        ("Paris", "**Answer: Paris**", True),
        ("SELECT 1", "```sql\nSELECT 1\n```\nOutput:\n```\n1\n```", True),
        ("007", "7", False),
        ("Route 66", "Highway 66", False),
    ],
)
def test_text(gold, response, correct):
    assert Text().is_correct(Problem("1", "?", gold), response) == correct


class ByLength(Verifier):
    async def score(self, node):
        return len(node.response) / 20 if node.finished else None


def test_text_votes_on_the_whole_answer_and_not_on_its_last_digit():
    engine = scripted_engine(["a LIMIT 1", "b LIMIT 1", "c ORDER BY a, b"])
    winners = [
        engine.solve("?", Strategy(BestOfN(24), ByLength(), 999, "best", task=task)) for task in (Math(), Text())
    ]
    assert [result.answer for result in winners] == ["1", "c ORDER BY a, b"]


def test_with_a_grader_best_takes_the_top_solution_even_with_no_number_in_it():
    task = WithGrader(Math(), lambda *_: True, all_vote=True)
    engine = scripted_engine(["a LIMIT 1", "c ORDER BY a, b"])
    assert engine.solve("?", Strategy(BestOfN(12), ByLength(), 999, "best", task=task)).response == "c ORDER BY a, b"


def test_an_async_grader_gets_the_whole_row():
    async def grader(problem, response):
        return response == problem.row["secret"]

    problem = Problem("7", "?", "", row={"secret": "b"})
    assert asyncio.run(grade(WithGrader(Math(), grader), problem, "ab")) == {"a": False, "b": True}


class Faulty(Task):
    def is_correct(self, problem, response):
        return json.loads(response)


@pytest.mark.parametrize(("response", "cause"), [("oops", "Expecting value"), ("0.5", "True or False")])
def test_a_task_that_fails_is_one_message_with_the_problem(response, cause):
    with pytest.raises(InputError, match=f"The task failed on problem 7: .*{cause}"):
        asyncio.run(grade(OwnTask(Faulty()), Problem("7", "?", ""), [response]))
