import pytest

from branchwise.engine.tasks.fences import fenced_blocks
from branchwise.engine.tasks.thought import without_thought


@pytest.mark.parametrize(
    ("reply", "blocks"),
    [
        ("No code, and ``` in a line.", []),
        ("```Python title=a\nx\n```\ntext\n~~~\ny\n~~~", [("python", "x\n"), ("", "y\n")]),
        ('```python\nx = "```"\n# as in ```sh\n```', [("python", 'x = "```"\n# as in ```sh\n')]),
        ('```py\n"""\n    ```\n    a\n    ```\n"""\n```', [("py", '"""\n    ```\n    a\n    ```\n"""\n')]),
        ("````md\n```\nx\n```\n````", [("md", "```\nx\n```\n")]),
        ("1. Write:\n    ```python\n    if a:\n    \tb\n    ```", [("python", "if a:\n\tb\n")]),
        ("```python\r\nx\r\n```\r\n", [("python", "x\n")]),
        ("```python\nx", [("python", "x\n")]),
        ("Here: ```python\nx\n```\nDone.", [("python", "x\n")]),
        ("```python\nf(x)```", [("python", "f(x)\n")]),
        ("<answer>\n```python\nx\n```\n</answer>", [("python", "x\n")]),
        ("<answer>```python\nx\n```</answer>", [("python", "x\n")]),
    ],
)
def test_fenced_blocks(reply, blocks):
    assert fenced_blocks(reply) == blocks


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>", "</think>"),
        ("\n<Thinking>", "</Thinking>"),
        ("[THINK]", "[/THINK]"),
        ("◁think▷", "◁/think▷"),
        ("<seed:think>", "</seed:think>"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    ],
)
def test_the_thought_is_what_a_response_opens_with(opening, closing):
    assert without_thought(f"{opening}a{closing}b") == "b"
    assert without_thought(f"a{closing}b") == "b"
    assert without_thought(f"{opening}a{closing}\n{opening}b{closing}c") == "c"
    assert without_thought(f"{opening}a") == ""
    assert without_thought(f"{opening}I end with `{closing}`.{closing}b {closing}") == f"b {closing}"


@pytest.mark.parametrize(
    "reply",
    [
        "[Reasoning]\n2 + 2 = 4\n[Answer]\n4",
        "[Think]\n2 + 2 = 4",
        "4. (I used no <think> tags.)",
        "4. (I used no </think> tag.)",
        "Write <think>a plan</think> first.",
        "seen[thought] = 1",
        'def reply(text):\n    return text.split("</think>")[-1]',
        "```python\n# what follows </think>\n```",
    ],
)
def test_a_tag_elsewhere_is_ordinary_text(reply):
    assert without_thought(reply) == reply
