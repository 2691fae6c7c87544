import os
import re
import resource
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from threading import Timer
from unittest.mock import patch

import pytest

from branchwise.engine import Choice, Math, Problem, Text
from branchwise.engine.data.columns import regrade
from branchwise.engine.data.readers import read_rows
from branchwise.engine.tasks.math import algebra, equivalence, equivalent, is_correct


@pytest.mark.parametrize(
    ("gold", "response", "correct"),
    [
        ("1200", "It costs $1,200.", True),
        ("12", "The answer is 12.\nThat took 3 steps.", True),
        ("3", "The answer is 12.\nThat took 3 steps.", False),
        ("-4", "The answer is 4.", False),
        ("4", "He sits in row B-4.", True),
        ("4", "7-4", False),
        ("0.6666666667", "The answer is 2/3.", True),
        ("0.67", "The answer is 2/3.", False),
        (r"2\sqrt{2}", r"So \boxed{\sqrt{8}}.", True),
        (r"2\sqrt{2}", r"So \boxed{2}.", False),
        (r"\text{east}", r"\boxed{\text{seat}}", False),
        ("0", "I do not know.", False),
        ("-2", "The answer is \u2212\uff12.", True),
        ("20", r"\boxed{20%}", True),
        ("0.2", "The answer is 20%.", True),
        (r"20\%", "The answer is 1/5.", True),
        ("20", "The answer is 0.2%.", False),
        ("4", "The answer is four.", True),
        ("€12.50", "The answer is 12.5 euros.", True),
        ("5 apples", "The answer is 5.", True),
        ("5 apples", "The answer is 6 apples.", False),
        ("5 hours", r"\boxed{5 \text{ minutes}}", False),
        ("7", "The answer is 3 + 4 = 7, since 1 + 1 = 2.", True),
        ("7", "<answer>7</answer> after 2 tries", True),
        ("0.5", r"\frac{1}{2}", True),
        ("2", r"It comes to $\frac{1}{2}$ of a cake.", False),
        ("3", r"The answer is \frac{3}{4} cups.", False),
        ("0.75", r"The answer is \frac{3}{4} cups.", True),
        (r"4\pi", r"The answer is 4\pi square units.", True),
        ("8", "The answer is 8 * 3 dollars.", False),
        ("12", "The answer is not 12.", False),
        ("12", "The answer is 12 or 13.", False),
        ("4", "The answer is minus 4.", False),
        ("5", "The answer is 5 million.", False),
        ("5", r"\boxed{\text{less than } 5}", False),
        ("5", "The answer is 5 more apples than Tom has.", True),
        ("12", "So the area is 12 cm^2.", True),
        ("B", "The answer is (B).", True),
        ("B", "The correct option is B) 12 apples", True),
        ("B", "Answer: **b**", True),
        ("B", "The answer is B, because 2 + 2 = 4.", True),
        ("B", "B. Paris", True),
        ("B", "It is not 12, so\n(B)", True),
        (r"\text{(C)}", "The answer is option C.", True),
        ("12", "The answer is (B) 12.", True),
        ("B", "The answer is (C) 12.", False),
        ("B", "The answer is B or C.", False),
        ("B", "The answer is (B) and (C).", False),
        ("B", "The answer is B, C.", False),
        ("A", "The answer is a dog.", False),
        ("Paris", "paris.", True),
        ("Paris", "The answer is Paris, which lies on 1 river.", True),
        ("Paris", "The answer is Rome, not Paris.", False),
        ("the Pacific Ocean", 'Answer: "Pacific ocean"', True),
        ("St. Louis", "The answer is St. Louis. It has an arch.", True),
        ("July 4, 1776", "The answer is July 4, 1776.", True),
        ("July 4, 1776", "The answer is July 4, 1777.", False),
        ("Apollo 11", "The answer is Gemini 11.", False),
        ("True", "The answer is yes.", True),
        ("no", "The answer is on.", False),
        ("C++", "The answer is C.", False),
        ("7", "It is \\boxed{3}.</think>So there are 7.", True),
        ("3", "[THINK]The answer is 3.", False),
        ("3", "<think>The answer is 3.</think>", False),
        ("-1, 4, 6", r"They are $\boxed{6}$, $\boxed{-1}$, and $\boxed{4}$.", True),
        ("10", r"Each has \boxed{5}, so both have \boxed{10}.", True),
        ("0.5", r"\boxed{\frac{1}{2}} or \boxed{0.5}", True),
        ("4", "Put it in \\boxed{}. The answer is 4.", True),
        ("B", "We get \\boxed{12}.\nThe correct option is `B`.", True),
        ("B", "Hence (B) is the correct answer.", True),
        ("B", "Option B is not correct.", False),
        ("D", "I would choose D.", True),
        ("8", "The answer is 8. Our answer is indeed reasonable for 2 bags.", True),
        ("8", "The answer is 8. No, that answer is wrong.", False),
        ("1250000", "Das sind 1\u202f250\u202f000 Euro.", True),
        ("125000", "The answer is 1,25,000.", True),
        ("5", "Es sind 12,5 Liter.", False),
        ("12.5", "Es sind 12,5 Liter.", True),
        ("2", "The answer is 2, 4, and 6.", False),
        ("6, 4, 2", "The answer is 2, 4, and 6.", True),
        ("7", "The answer is x = 3 or x = 7.", False),
        ("3", "The answer is 3 cats and 7 dogs.", False),
        ("2x+3y=6", "The answer is 2x + 3y = 6.", True),
        ("3", "The answer is x >= 3.", False),
        ("12", "The answer is 3 x 4 = 12.", True),
        ("40 (miles)", r"\boxed{40}", True),
        ("1.5e-7", "The answer is 1.5 \u00d7 10\u207b\u2077.", True),
        ("1.5e-7", r"\boxed{1.5 \times 10^{-8}}", False),
        ("20", "Answer: After 3 days, Mia has 20 shells.", True),
        ("4", "Answer: Ann pays 4 times, so 12 in all.", False),
        ("9", "She has **9** left after 2 days.", True),
        ("30", "#### 1. Add\n10 + 20 = 30", True),
        ("6", "\\boxed{6}\n\nProblem 2: What is 1 + 1?\n\\boxed{2}", True),
        ("BD", "The answer is (D) and (B).", True),
        ("BD", r"\boxed{B, C, D}", False),
        ("7", r"\framebox{7}", True),
        ("A", r"\boxed{\textbf{(A)}\;\frac{1}{2}}", True),
        (r"2\pi", "The answer is 2\u03c0.", True),
        ("2.5", "It takes 2\u00bd cups.", True),
        ("3", "So it is 5\u221a3 long.", False),
        ("5 m", "The answer is 5 kg.", False),
        ("5 m", "The answer is 5 metres.", True),
        (r"5 \text{ cm}^2", r"\boxed{5 \text{ cm}^3}", False),
        (r"30^\circ C", "The answer is 30\u00b0F.", False),
        ("x+1", "Final answer:\n$$\nx + 1\n$$", True),
        ("7:15 pm", "The answer is 7:15 a.m.", False),
        ("11/2", "The answer is 1 1/2.", False),
        ("C", "The answer is C.\n\nOption B is correct only when friction is zero.", True),
        ("A", "Neither option B nor option A is correct.", False),
        ("96", "The answer should be around 100.\n12*8 = 96\nShe pays $96.", True),
        ("36", "The answer is 36.\n\nNote that the answer must be positive.", True),
        ("36", "The answer is 36.\n\nThis answer is a multiple of 4.", True),
        ("20", "**Step 3:** Add them to get 20 shells.", True),
        ("7", "### Answer\n1. First add 3 and 4.\n2. The total is 7.", True),
        ("12500", "The total is $12{,}500$.", True),
        ("-5", r"So the profit is -\$5.", True),
        ("-5", "The result is \u20135.", True),
        ("3.2e21", "The answer is 3.2e21 joules.", True),
        (r"\frac{\pi}{4}", "So the angle is \u03c0/4.", True),
        ("25", "The answer is approximately 25\u03c0.", False),
        ("1250", r"So $\boxed 1,250$", True),
        ("0.5", r"$\boxed\frac{1}{2}$", True),
        ("9", "$$\\boxed{2}$$\n\nand\n\n$$\\boxed{9}$$", False),
        ("2, 9", r"The smaller root is $\boxed{2}$ and the larger root is $\boxed{9}$.", True),
        ("18", r"She sells \boxed{9} eggs, earning \boxed{18} dollars.", True),
        ("3", "The answer is 3, or maybe 7.", False),
        ("3", "The answer is $3$ and 7.", False),
        ("3", "The answer is 3 hours 20 minutes.", False),
        ("7", "The answers are 3 and 7.", False),
        ("7", "So x = 3 or x = 7.", False),
        (r"\sqrt{2}", r"The answer is \sqrt{2} and \sqrt{3}.", False),
        ("A", "Answer: (A) 12 and (C) 15", False),
        ("9", "The answer is x^2+y^2=9.", False),
        ("5 m", r"$\boxed{5}$ kg", False),
        ("5 square meters", "The answer is 5 square feet.", False),
        ("5", "So he earns $5 million.", False),
        ("14", "The answer is 14.<|im_end|>What is 2 + 3? The answer is 5.", True),
        ("18", r"<|channel|>analysis<|message|>\boxed{12}<|end|><|channel|>final<|message|>The answer is 18.", True),
        ("20", "Answer: Mia has 20 shells after 3 days.", True),
        ("C", "Therefore, the correct statement is C.", True),
        ("C", r"We get \boxed{12}, which is option C.", True),
        ("C", '{"answer": "C"}', True),
        ("C", "The answer is C) -5.", True),
        ("AC", "The correct answers are A and C.", True),
        ("13 ($)", "The answer is $13.", True),
        ("6", "So the area is 6m^2.", True),
    ],
)
def test_verdicts(gold, response, correct):
    assert is_correct(gold, response) == correct


@pytest.mark.timeout(120)
def test_a_tower_of_powers_gets_a_verdict_on_a_worker_thread_and_grading_goes_on():
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_correct, "1", r"\boxed{9^{9^{9^{9^9}}}}").result()
        assert pool.submit(equivalent, "x+1", "1+x").result()


def test_an_interrupted_comparison_leaves_no_verdict_for_the_next():
    assert equivalent("y+1", "1+y")
    with patch("concurrent.futures.Future.result", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        equivalent("y+2", "2+y")
    assert not equivalent("y+3", "4+y")


def test_a_comparison_that_waits_for_the_processor_still_gets_its_verdict():
    assert equivalent("y+4", "4+y")
    (process := algebra._helper.child.process).send_signal(signal.SIGSTOP)
    Timer(5.5, process.send_signal, [signal.SIGCONT]).start()
    assert equivalent("y+5", "5+y")


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2048, reason="too few files can be open")
def test_grading_works_in_a_process_with_a_thousand_files_open():
    with ExitStack() as stack:
        for _ in range(1024):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        algebra._helper.close()
        assert algebra.same_by_algebra("y+1", "1+y")


@pytest.mark.timeout(60)
@pytest.mark.parametrize("piece", [*"9 \n`~$*_#.<[{\\", "a ", "Ab ", "\\(", "\\boxed{", "answer is ", "1,000", "(E) "])
@pytest.mark.parametrize("length", [390, 200_000])
def test_endless_repetition_gets_a_verdict(piece, length):
    problem = Problem("1", "Which?\nA. one\nB. two\nC. 5 apples", "C")
    for response in (run := piece * (length // len(piece)), f"The answer is {run}"):
        assert not is_correct("5 apples", response)
        assert not Choice().is_correct(problem, response)
        assert not Text().is_correct(problem, response)


def test_algebra_tells_the_gold_answers_of_math500_from_other_spellings_and_other_values(public_data):
    """Only formulas take part: for the rest, and for equal strings, no algebra is needed."""
    golds = sorted({row.fields["answer"] for row in read_rows(public_data / "math500/test.jsonl")})
    formulas = [gold for gold in golds if re.search(r"\\(?:sqrt|pi|d?frac)|\^[^\\]", gold)]
    formulas = [gold for gold in formulas if not re.search(r"[,=_]|\\(?:text|mbox|begin|pm)|^\d+ ?\\frac", gold)]
    equivalent.cache_clear()
    with patch.object(equivalence, "same_by_algebra", wraps=algebra.same_by_algebra) as asked:
        assert [gold for gold in formulas if not is_correct(gold, rf"\boxed{{({gold}) \cdot 2 - ({gold})}}")] == []
        assert [gold for gold in formulas if is_correct(gold, rf"\boxed{{({gold}) \cdot 2}}")] == []
    assert asked.call_count == 2 * len(formulas) > 150


def test_the_closing_sentences_of_gsm8k_give_its_answers(public_data):
    """The rest end on a slip, on another unit than the question's, or on a step before the answer."""
    verdicts = Counter()
    for row in islice(read_rows(public_data / "gsm8k/train.jsonl"), 3000):
        solution, _, gold = re.sub("<<.*?>>", "", row.fields["answer"]).partition("\n#### ")
        answer = Math().given(row.fields["question"]).extract(solution)
        verdicts[answer and equivalence.plainly_equivalent(gold, answer)] += 1
    assert (verdicts[True], verdicts[None]) == (2980, 4)


def test_every_worked_solution_of_math500_is_correct(public_data):
    rows = read_rows(public_data / "math500/test.jsonl")
    assert [correct for _, correct in regrade(rows, response="solution")] == [True] * 500


def test_verdicts_agree_with_all_those_published_for_gsm8k_solutions(public_data):
    rows = list(read_rows(public_data / "gsm8k/example_model_solutions.jsonl"))
    agreements = [
        correct == row.fields[model]["is_correct"]
        for model in ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
        for row, correct in regrade(rows, response=f"{model}.solution")
    ]
    assert agreements == [True] * 5276
