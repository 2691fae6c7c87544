"""How the tasks read a reply. The verdicts are model-labelled."""

from unittest.mock import patch

import pytest

from branchwise.engine import Choice, Math, Problem, Text
from branchwise.engine.data.readers import read_rows
from branchwise.engine.tasks.math import equivalence
from branchwise.engine.tasks.math.extraction import marked_answer
from branchwise.engine.tasks.options import listed_options
from branchwise.engine.tasks.task import Cue

PLANETS = "Which planet is the largest?\nA. Mars\nB. Jupiter\nC. Venus\nD. The Earth"
FORMULAS = "What is the area?\nA. 2\\pi r\nB. \\pi r^2\nC. \\frac{1}{2}\nD. 12"


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("<|begin_of_box|>B<|end_of_box|>", "B"),
        ("<|START_RESPONSE|>The answer is B.<|END_RESPONSE|>", "B"),
        ("B<|im_end|>\n<|im_start|>user\nThe answer is A.", "B"),
        ("B</s>", "B"),
        ("Answer: B<end_of_turn>", "B"),
        ("Answer: B<\uff5cend\u2581of\u2581sentence\uff5c>", "B"),
        ("<seed:think>The answer is A.</seed:think>B", "B"),
        ("The answer is... B", "B"),
        ("The answer is\u2026 **B**!", "B"),
        ("The answer is . . . B", "B"),
        ("The answer is:\n\n(B)", "B"),
        ("Answer - B", "B"),
        ("Answer: <B>", "B"),
        ("Answer: [[B]]", "B"),
        ("Answer: [B] Jupiter", "B"),
        ("Answer: \u3010B\u3011", "B"),
        ("Answer: {B}", "B"),
        ("Answer: $B$", "B"),
        ("Answer: 'B'", "B"),
        ("The answer is [B], by far.", "B"),
        ("[B]", "B"),
        ("<answer>B</answer>", "B"),
        ("<ANSWER>\nB. Jupiter\n</ANSWER>", "B"),
        ('{"answer": "B", "why": "A is small"}', "B"),
        ("**Answer:**B", "B"),
        ("**The answer is B.** Mars is small.", "B"),
        ("The answer is B Jupiter.", "B"),
        ("The answer is B as it is a gas giant.", "B"),
        ("The answer is Jupiter (B).", "B"),
        ("The answer is clearly option B.", "B"),
        ("The answer is the planet Jupiter.", "B"),
        ("The answer is earth.", "D"),
        ("The answer is B. A is small.", "B"),
        ("The answer is B. I am sure.", "B"),
        ("The answer is B. C. Venus is small.", None),
        ("B\n\nIt is 11 times as wide as the Earth.", "B"),
        ("B) Jupiter\nIt is far larger than Mars.", "B"),
        ("**B. Jupiter**\n\nA. Mars is small.\nC. Venus is small.", "B"),
        ("A. Mars\n\nThe others:\nB. Jupiter is gas.\nC. Venus is hot.", "A"),
        ("(B) Jupiter, since it holds 318 Earths.", "B"),
        ("B. Jupiter. It is not as small as Mars.", "B"),
        ("B: Jupiter is the largest.\nIt has 95 moons.", "B"),
        ("Option B is correct.\n\nMars is small.", "B"),
        ("Jupiter. It outweighs the rest.", "B"),
        ("So the largest planet is Jupiter.", "B"),
        ("Jupiter is the largest planet.", "B"),
        ("A. Mars is small.\nB. Jupiter is huge.\nC. Venus is hot.\nD. The Earth is ours.", None),
        ("A. Mars\nB. Jupiter\nC. Venus\nD. The Earth", None),
        ("A. Mars is small.\nB. Jupiter is huge.\n\nB", "B"),
        ("A: Mars is small.\nB: Jupiter is huge.\nSo I pick B.", "B"),
        ("Answer: We compare the 4 planets.\nMars is small.\n\n**B**", "B"),
        ("Answer:\nMars is the smallest.\nThat leaves one.\nB. Jupiter", "B"),
        ("Answer: First consider Mars.\nIt is small.\n\nB", "B"),
        ("Answer: A planet's size is its radius.\n\n(B)", "B"),
        ("The answer is B. The most tempting answer is D.", "B"),
        ("Correct answer: B\nIncorrect answer: A", "B"),
        ("Answer: B\nWrong answers: A, C and D", "B"),
        ("The answer is B. Many people think the answer is D.", "B"),
        ("The answer is B. The answer is not A.", "B"),
        ("The answer is B. A frequent but mistaken answer is C.", "B"),
        ("The answer is B. Another answer is A, but that is wrong.", "B"),
        ("The answer is B. If the answer is A, Mars would be huge.", "B"),
        ("The answer is A. No, the answer is B.", "B"),
        ("The answer is A. Or rather, the answer is B or C.", None),
        ("The answer is B and D.", "BD"),
        ("A. Mars is small.\nB. Jupiter is huge.\nC. Venus is hot.\n\nB. Jupiter", "B"),
        ("B. Jupiter\n\nThe others:\nA. Mars\nC. Venus", "B"),
        ("Answer:\nA. Mars is small.\nB. Jupiter is huge.\n\nB", "B"),
        ("Answer: A is wrong, as Mars is small.\nSo I pick B.", "B"),
        ("Answer: The smallest is Mars.\nSo the largest is Jupiter.", "B"),
        ("So the answer would be Jupiter.", "B"),
        ("So the answer must be (B), as it is a giant.", "B"),
        ("The answer is Saturn.", None),
        ("The answer is F.", None),
        ("It is not Mars.", None),
        ("Mars is small.\nI cannot tell.", None),
        ("I do not know.", None),
        ("", None),
    ],
)
def test_the_option_of_a_reply(response, letter):
    assert Choice().given(PLANETS).extract(response) == letter


@pytest.mark.parametrize(
    ("question", "options"),
    [
        ("Which?\n(A) one\n(B) two\nAnswer with a letter.", ["one", "two"]),
        ("Which? a) one, b) two, c) three", ["one", "two", "three"]),
        (
            "Which?\nA. E. coli\nB. B. subtilis\nor so\nC. Both A. and B. do",
            ["E. coli", "B. subtilis\nor so", "Both A. and B. do"],
        ),
        ("A. Smith has:\nA. one\nB. two", ["one", "two"]),
        ("Who is A. Smith?", []),
    ],
)
def test_the_options_that_a_question_lists(question, options):
    assert list(listed_options(question).values()) == options


def test_a_negative_option_keeps_its_sign():
    assert Choice().given("Which?\nA. 5\nB. -5").extract("-5") == "B"


def test_an_option_whose_text_is_a_letter_or_looks_like_several():
    task = Choice().given("Which?\nA. B\nB. ACID\nC. C. elegans\nD. 5")
    assert [task.extract(f"The answer is {text}.") for text in ("B", "ACID", "5.0")] == ["B", "B", "D"]


@pytest.mark.parametrize(
    ("response", "letter"),
    [("The answer is B.", "B"), (r"\boxed{\pi r^2}", "B"), ("The answer is 0.5.", "C"), ("So 3 * 4 = 12.", "D")],
)
def test_a_letter_a_text_or_a_number_takes_no_algebra(response, letter):
    equivalence.equivalent.cache_clear()
    with patch.object(equivalence, "same_by_algebra", side_effect=AssertionError):
        assert Choice().is_correct(Problem("1", FORMULAS, letter), response)
        assert not Choice().is_correct(Problem("1", FORMULAS, "A"), response)
        assert not any(Math().same("Paris (France)", other) or Math().same("B", "12") for other in ("Rome", "C++"))


def test_an_option_is_found_by_algebra_where_nothing_else_settles_it():
    assert Choice().given(FORMULAS).extract(r"\boxed{r^2 \cdot \pi}") == "B"


@pytest.mark.parametrize(
    ("question", "response", "answer"),
    [
        ("What do 16 glasses cost?", "She pays $64 for 16 glasses.", "64"),
        ("", "She pays $64 for 16 glasses.", "64"),
        ("What do 16 glasses cost?", "She gets 16 glasses for $64.", "64"),
        ("What do sixteen glasses cost?", "The 16 glasses cost $64.", "64"),
        ("How many glasses does $64 buy?", "She pays $64 for 16 glasses.", "16"),
        ("", "The 16 glasses cost $64.", None),
        ("", "16 * 4 = 64\nThe 16 glasses cost $64.", "64"),
        ("", "She has 5 pears, not 6.", "5"),
        ("", "The ratio is 3:4.", "3:4"),
        ("", r"So the chance is $\frac{1}{6}$ for 2 dice.", r"\frac{1}{6}"),
        ("", "x+1", "x+1"),
        ("", "(3, 4)", "(3, 4)"),
        ("", "The answer is 2**10.", "2^10"),
        ("", "The answer is 12 (3 * 4 = 12).", "12"),
        ("", "The answer is 64 - she pays 4 each.", "64"),
        ("", "Answer: 42 | Confidence: 90%", "42"),
        ("", '{"answer": 42, "steps": 3}', "42"),
        ("", "The answer is 5.\n\nTo verify the answer: 5 + 3 = 8.", "5"),
        ("", "Let's find the answer:\nFirst, 3 + 4 = 7.\nThen 7 * 2 = 14.", "14"),
        ("", "Answer: Mia has 20 shells.\nShe found 3 today.", "20"),
        ("Mia finds 20 shells, then 3.", "Answer: Mia first has 20 shells.\nThen she has 23.", "23"),
        ("", "Tom has 9 left after giving away 3.", "9"),
        ("A car goes 60 km an hour. How far in 3 hours?", "At 60 km an hour it goes 180 km in 3 hours.", "180"),
        ("How long does it take to read 120 pages?", "He reads 120 pages in 4 days.", "4"),
        ("", "There are 48 sides because 8 times 6 equals 48.", "48"),
        ("", "50 / 3 = 16.67, which rounds up to 17.", "17"),
        ("", "Each correct answer is worth 5 points.\nSo she has 15 points.", "15"),
        ("", "It is 18 years, when her brother is 21.\nI hope that helps!", "18"),
        ("What is 3 + 4?", "It is 3 or 7.", None),
        ("How long are 3 films?", "The answer is 3 hours 20 minutes.", "3 hours 20 minutes"),
        ("What do 16 glasses cost?", "Answer: The 16 glasses cost $64.", "64"),
        ("", "The answer is 64, for all 16 glasses.", "64"),
        ("", "Answer: Tom starts with 5 pears.\nHe buys 3, so he has 5 + 3 = 8.", "8"),
        ("", "Answer: Tom now has 8 pears.\n\nExplanation: he had 5 and bought 3.", "8"),
        ("", "<answer>\nTom starts with 5 pears.\nThen he has 5 + 3 = 8.\n</answer>", "8"),
        ("", "[Thought]\n5 + 3 = 8\n[Answer]\n8", "8"),
        ("", "The answer is 8. A common incorrect answer is 2.", "8"),
        ("", "The answer is 8. The answer is less than 10, as it must be.", "8"),
        ("", "The answer is 2. Wait, the answer is actually 8.", "8"),
        ("", "The answer is <|begin_of_box|>8<|end_of_box|>.<|user|>", "8"),
        ("", "The answer is 8.\n\n" + "That took 2 steps. " * 500, "8"),
    ],
)
def test_the_number_of_a_reply(question, response, answer):
    assert Math().given(question).extract(response) == answer


@pytest.mark.parametrize(
    ("gold", "response", "correct"),
    [
        ("Lima", "The right answer is Lima. It lies on the coast.", True),
        ("Lima", "So, the answer is: Lima", True),
        ("Lima", "Correct answer: Lima", True),
        ("Lima", "The answer to your question is Lima, the capital of Peru.", True),
        ("Lima", "Answer: Lima\nExplanation: it is the seat of government.", True),
        ("Lima", "Answer: Lima\nExact Confidence: 0.9", True),
        ("Lima", "Answer: Lima\nHope this helps", True),
        ("Lima", "Answer: Lima\nconfidence: high", True),
        ("Lima", "Answer: Lima (95% sure)", True),
        ("Lima", "### Answer\nLima\n\nIt is large.", True),
        ("Lima", "*The answer is Lima.*", True),
        ("Lima", "The answer is __Lima__ in Peru.", True),
        ("Lima", "***Lima***", True),
        ("Lima", 'The answer is "Lima".<|eot_id|>', True),
        ("Lima", r"\boxed{\textbf{Lima}}", True),
        ("Lima", "The answer is Lima. A common wrong answer is Cusco.", True),
        ("Cusco", "The answer is Lima. A common wrong answer is Cusco.", False),
        ("Lima", "The answer is Lima or Cusco.", False),
        ("Lima", "The answer is **Lima** or **Cusco**.", False),
        ("Lima", "The answer is not Lima.", False),
        ("Lima", "The answer is Lima. No, the answer is Cusco.", False),
        ("John F. Kennedy", "The answer is John F. Kennedy. He was young.", True),
        ("11 p.m", "The answer is 11 p.m. to midnight.", False),
        ("vitamin C", "The answer is vitamin C. It is in limes.", True),
        ("The Good, the Bad and the Ugly", "The answer is The Good, the Bad and the Ugly.", True),
        ("tac", "```python\nprint('cat'[::-1])\n```\nThe answer is tac.", True),
        ("tac", "Answer: tac\n\n```\nc a t\n```", True),
        ("tac", "```\nc a t\n```\n\\boxed{tac}", True),
        ("SELECT 1", "The answer is:\n```sql\nSELECT 1\n```", True),
        ("SELECT 1", "```sql\nSELECT 1\n```\nThe answer is the query above.", True),
        ("SELECT 1", "<answer>\n```sql\nSELECT 1\n```\n</answer>", True),
        ("SELECT a FROM t", "Answer: SELECT a\nFROM t\n\nIt is short.", True),
        ("answer: 5", "```yaml\nanswer: 5\n```", True),
        ('{"answer": "x"}', '{"answer":"x"}', True),
        ("Stop. Look.\n\nGo.", "<answer>Stop. Look.\n\nGo.</answer>", True),
        ("Stop.", "<answer>Stop. Look.</answer>", False),
        ("the Beatles", "Beatles!", True),
        ("a violin", "The violin", True),
        ("U.S.", "US", True),
        ("J. K. Rowling", "J.K. Rowling", True),
        ("July 4, 1776", "july\u00a04 1776", True),
        ("Jean-Paul", "Jean Paul", True),
        ("1,000", "1000", True),
        ("vitamin A", "vitamin", False),
        ("C++", "C", False),
        ("C#", "C", False),
        ("-5", "5", False),
        ("3.5", "3 5", False),
        ("?", "!", False),
        ("( ) )", "( ( )", False),
        ("SELECT a, b FROM t", "SELECT a b FROM t", False),
        ("SELECT a FROM t WHERE b > 1", "SELECT a FROM t WHERE b < 1", False),
        ("x - y", "x / y", False),
        ("ls -a", "ls a", False),
    ],
)
def test_the_text_of_a_reply(gold, response, correct):
    assert Text().is_correct(Problem("1", "?", gold), response) == correct


def test_text_that_keeps_its_case_keeps_its_articles_and_punctuation():
    assert Text().same("The end, at last", "end at last")
    assert not Text(ignore_case=False).same("the end, at last", "the end at last")


@pytest.mark.parametrize(("task", "golds"), [(Math(), ["1", "2"]), (Choice(), ["A", "B"]), (Text(), ["Lima", "Rome"])])
def test_any_gold_answer_is_right(task, golds):
    problem = Problem("1", PLANETS, golds[0], aliases=golds[1:])
    assert [task.is_correct(problem, f"The answer is {each}.") for each in (*golds, "C")] == [True, True, False]


@pytest.mark.parametrize(
    "response",
    [
        "",
        "She pays $64 for 16 glasses, or so I think",
        "Answer: Let us take 2 steps.\nIt is 3 or 4, on Mars or Venus",
        "The answer should be near 100, but not quite",
        "The answer is not A. I cannot tell if",
        "A common wrong answer is 7, and some might think",
        "It goes in <answer> tags, with $ and ** and \\boxed{",
        "Here is my answer:",
        "<think>The answer is 7.</think>It is hard to say",
    ],
)
@pytest.mark.parametrize(("task", "answer"), [(Math(), "64"), (Choice(), "B"), (Text(), "Lima")])
def test_the_answer_after_a_cue_is_the_one_that_counts(task, answer, response):
    task = task.given(PLANETS)
    assert task.cue(response)
    cued = f"{response}\n{Cue().text} {answer}."
    assert task.extract(cued) == answer
    assert task.cue(cued) is None


def test_only_a_reply_that_states_no_answer_is_cued():
    choice = Choice().given(PLANETS)
    assert choice.cue(r"So \boxed{r > 5}.") == Cue("The answer is", ("A", "B", "C", "D"))
    assert not any(map(choice.cue, ["B", "B. Jupiter", r"So \boxed{B}.", "Answer: Jupiter"]))
    assert not any(map(Math().cue, [r"\boxed{3}", "So.\n#### 3", "3", r"$\frac{1}{2}$"]))
    assert all(map(Text().cue, ["Shakespeare wrote Hamlet.", "It is Lima", "It's Lima."]))
    assert not any(
        map(
            Text().cue,
            ["Paris.", "The Lord of the Rings.", '{"a": 1, "b": 2}', "SELECT a FROM t", "Use:\n```sh\nls -a\n```"],
        )
    )


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("So 1,200.\n#### 1,200", "1,200"),
        (r"So $\boxed{90^\circ}$.", r"90^\circ"),
        ("<think>The answer is x.</think>**Answer:** billing<|im_end|>", "billing"),
        ("The answer is not spam.", "not spam"),
        ("The answer is J. K. Rowling.", "J. K. Rowling"),
        ("She pays $64.", None),
        ("B", None),
    ],
)
def test_a_marked_answer_is_never_a_guess(text, answer):
    assert marked_answer(text) == answer


@pytest.mark.parametrize("name", ["grading", "responses", "tasks/responses"])
def test_verdicts_agree_with_the_cases(public_data, name):
    path = public_data.parent / f"cases/{name}.jsonl"
    if not path.exists():
        pytest.skip("there is no cases folder beside BRANCHWISE_TEST_DATA")
    tasks = {"math": Math(), "choice": Choice(), "text": Text()}

    def verdict(case):
        options = (f"\n{letter}. {text}" for letter, text in zip("ABCD", case.get("choices", ()), strict=False))
        gold, *aliases = case["answer"] if isinstance(case["answer"], list) else [case["answer"]]
        problem = Problem("1", case.get("question", "") + "".join(options), gold, aliases=aliases)
        return tasks[case.get("task", "math")].is_correct(problem, case["response"])

    cases = [row.fields for row in read_rows(path) if row.fields.get("task") != "code"]
    assert len(cases) > 15
    assert [case for case in cases if verdict(case) != case["expected"]] == []
