"""The final answer of a response: what is boxed, else what is announced, else the last number."""

import re

from branchwise.engine.answers.numbers import NUMBER

_TAIL = 4000  # characters; the answer is at the end, and this bounds the work on any text
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_ANNOUNCEMENT = re.compile(r"(?i:answer(?: is\b|\**:)|^####|^A:)[\s:*]*", re.MULTILINE)
_MATH = re.compile(r"\$\$?([^$]+)\$\$?(?!\d)|\\[(\[](.+?)\\[)\]]")
_WORD = re.compile(r"(?<![\\\w])(?!(?:pi|sqrt|sin|cos|tan|log|ln)\b)[^\W\d_]{2,}")


def final_answer(response: str) -> str | None:
    text = response[-_TAIL:].replace("\u2212", "-")
    if boxed := last_boxed(text):
        return boxed
    for announcement in reversed(list(_ANNOUNCEMENT.finditer(text))):
        if answer := _announced(text[announcement.end() :].partition("\n")[0]):
            return answer
    numbers = NUMBER.findall(text)
    return _bare(numbers[-1]) if numbers else None


def last_boxed(text: str) -> str | None:
    for box in reversed(list(_BOX.finditer(text))[-8:]):
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", text[box.end() :]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return text[box.end() : box.end() + brace.start()].strip()
    return None


def _announced(line: str) -> str:
    if math := _MATH.match(line):
        return (math[1] or math[2]).strip()
    phrase = re.split(r"\.(?:\s|$)", line.replace("**", ""))[0].rpartition("=")[2].strip()
    number = NUMBER.search(phrase)
    return _bare(number[0]) if number and (_WORD.search(phrase) or number[0] == phrase) else phrase


def _bare(number: str) -> str:
    return number.replace("$", "")
