"""The final answer of a response: what is boxed, else what is announced, else what it ends with."""

import re
from collections.abc import Collection
from itertools import islice

from branchwise.engine.tasks.math.boxes import last_boxed
from branchwise.engine.tasks.math.normalization import EMPHASIS, normalize
from branchwise.engine.tasks.math.numbers import NUMBER
from branchwise.engine.tasks.math.words import QUALIFIED, WORD, is_relation, letters, option
from branchwise.engine.tasks.thought import without_thought

_TAIL = 4000  # characters; the answer is at the end, and this bounds the work on any text
_MARKER = r"^####(?!#)(?=[^\n]*\s*\Z| *[-$\d,./]+ *$)"  # GSM8K's. A heading has words, and text under it
_LETTER = r"(?-i:\(?[A-Z]\)?)"
_FLAGS = re.MULTILINE | re.IGNORECASE
_HEADING = r"^[#* ]*(?:final )?answer\**$(?=\s*(?:[^\n]*(?:\s*\Z|\n\n)|\\\[|\$\$))"  # over one line, and not a working
_ANNOUNCEMENT = re.compile(
    r"(?:(?:(?<!this )(?<!that )answer|(?:correct|right|best) (?:option|choice))(?: is\b|[*\"]*:)|answers are\b"
    rf"|th(?:is|at) answer is(?= wrong| incorrect| not)|<answer>|{_MARKER}|{_HEADING}|^(?-i:A):)[\s:*]*",
    _FLAGS,
)
# These are as often said in passing, so they count only on the last line of a response that announces nothing.
_HINT = re.compile(
    r"answer (?:is|(?:would|should|must|will|seems to) be) "
    rf"|\b(?:choose|pick|select|go with|matches|is) (?=(?:option|choice) {_LETTER}[.,]?$)"
    rf"|\b(?:choose|pick|select|go with|(?:correct|right|best) \w+ (?:here )?is) (?={_LETTER}(?:[.,]|$))"
    rf"|(?=(?<![\w(]){_LETTER} is (?:correct|right|the (?:(?:correct|right|best) (?:option|choice|answer)|answer))"
    r"(?:[.!]|$|,? (?:because|since|as)\b))",
    _FLAGS,
)
_DOUBT = re.compile(r"(?i)\b(?:neither|nor|not|if|whether|some)\b[^.]*$")
_VERDICT = re.compile(rf"({_LETTER}) is ")
# As in "This answer is consistent with the diagram", which leaves the answer as it was.
_REMARK = re.compile(
    r"(?:(?:\w+ly|also|indeed|therefore|thus) )?(?:(?:consistent|correct|reasonable|valid|verified|confirmed|plausible"
    r"|accurate|unique|supported|based|obtained|derived|expressed|rounded|in (?:line|agreement|simplest|lowest))\b"
    r"|right[.,]|the same\b)"
)
_NEW_QUESTION = re.compile(
    r"(?:\n[#* ]{0,8}|\. )(?:(?:Question|Problem)(?: \d+)?|Q|Human|User)\**:"
    r"|\n#+ (?:Question|Problem) \d|<\|\w*end\w*\|>"
)
_MATH = re.compile(r"\$\$?((?:\\.|[^$\\])+)\$\$?(?!\d)|\\[(\[](.+?)\\[)\]]", re.DOTALL)
_AND = re.compile(r",? (?:and|or) |[,;] ?")
_COMMAND = re.compile(r"\\[a-zA-Z]")
_OPERATION = re.compile(r"\\[a-zA-Z]|[*^+]|\d [-/] \d")
_UNIT = re.compile(rf" {WORD.pattern}(?![^{{]*\}})")  # a word outside braces
_POWER_OF_UNIT = re.compile(r"(?:(?<=[A-Za-z]{2})|(?<=\d m)|(?<=\dm))\^\{?\d\}?")
_NAMED_PART = re.compile(r"\\(?:begin|end|text)\{[^{}]*\}")
_CLAIM_END = re.compile(
    r"(?<!\b[SM]t)(?<!\b[DM]r)\.(?:\s|$)|</answer>|,? (?:because|since|which)\b(?! is \S*\d)|, as\b"
)
_ASIDE = re.compile(
    r"\([^()]*\)|^(?i:after|before|in|for|with|at|on|over|if|when|by|from|of)\b.*?, "
    r"| (?:after|before|in|for|over|within|per|on|at|across|among) (?:the |all |each of the )?\$?[\d.,]+"
)
_MORE = re.compile(r",? (?:and|or)\b[^.\n]*\d")
_SCALE = re.compile(r" (?:hundred|thousand|[mb]illion|trillion)\b")
_SHORT_REPLY = re.compile(r"[^\W\d_]{2,20}(?:[ '-][^\W\d_]{1,20}){0,2}")


def final_answer(response: str) -> str | None:
    text, ending = reply_of(response), response[-_TAIL:].strip().rpartition("\n")[2]
    stressed = {number[0] for found in EMPHASIS.finditer(ending) if (number := NUMBER.match(found[2]))}
    if boxed := last_boxed(text):
        later = _last_announced(text[boxed.end :]) or _hinted(text[boxed.end :])
        return later if later and option(later) and not option(boxed.text) else boxed.text
    return _last_announced(text, stressed) or _hinted(text, stressed) or _unannounced(text.strip(), stressed)


def reply_of(response: str) -> str:
    """Returns the normalized end of a response, without its thought or a new question that it runs on into."""
    text = without_thought(response)
    for question in islice(_NEW_QUESTION.finditer(text), 8):
        before = normalize(text[: question.start()][-_TAIL:])
        if last_boxed(before) or _last_announced(before):
            return before
    return normalize(text[-_TAIL:])


def marked_answer(solution: str) -> str | None:
    """The final answer of a worked solution. Unlike a response's, it is never guessed from how the text ends."""
    *before, end = re.split(_MARKER, solution[-_TAIL:].replace(" ####", "\n####"), flags=re.MULTILINE)
    if boxed := last_boxed(end):
        return boxed.text
    return end.strip() if before else _last_announced(end)


def _last_announced(text: str, stressed: Collection[str] = ()) -> str | None:
    claims = [text[found.end() :] for found in reversed(list(_ANNOUNCEMENT.finditer(text)))]
    claims.sort(key=lambda claim: _REMARK.match(claim) is not None)
    return next(filter(None, (_formulas(claim) or _claimed(claim, stressed) for claim in claims)), None)


def _hinted(text: str, stressed: Collection[str] = ()) -> str | None:
    line = text.strip().rpartition("\n")[2]
    claims = [line[found.end() :] for found in _HINT.finditer(line) if not _DOUBT.search(line[: found.start()])]
    answer = claims and (_formulas(claims[-1]) or _claimed(claims[-1], stressed))
    return answer if answer and (option(answer) or re.search(r"\d", answer) or not re.search(r"\d", text)) else None


def _formulas(text: str) -> str:
    """Returns the formula that starts the text, with any that are listed after it, unless words carry it on."""
    parts, at, rest = [], 0, ""
    while (found := _MATH.match(text, at)) and not (found[0][1] != "$" and found[1] and "\n" in found[1]):
        parts.append((found[1] or found[2]).strip().removesuffix("."))
        if not (joined := _AND.match(rest := text[found.end() :])):
            break
        at = found.end() + joined.end()
    carried = _MORE.match(rest) or _SCALE.match(rest)
    return ", ".join(parts) + (carried[0] if carried else "")


def _listed(claim: str) -> str | None:
    values = [item.rpartition("=")[2].strip() for item in re.split(r",? (?:and|or) |[,;] ", claim)]
    plain = (NUMBER.fullmatch(value) or (_COMMAND.search(value) and not WORD.search(value)) for value in values)
    return ", ".join(values) if len(values) > 1 and all(plain) else None


def _claimed(text: str, stressed: Collection[str]) -> str:
    claim = _CLAIM_END.split(text.partition("\n")[0].replace("**", ""))[0].strip()
    claim = quoted[1] if (quoted := re.fullmatch(r'"([^"]*)"[ ,}]*', claim)) else claim
    if verdict := _VERDICT.match(claim):
        return verdict[1]
    if option(claim) or letters(claim):
        return claim
    if listed := _listed(claim):
        return listed
    if is_relation(claim):
        return claim
    phrase = re.sub("^(?:about|approximately|exactly) ", "", claim.rpartition("=")[2].strip())
    if QUALIFIED.search(phrase):
        return phrase
    head = _UNIT.split(phrase, maxsplit=1)[0]
    if _OPERATION.search(head) and not WORD.search(_NAMED_PART.sub("", head)):
        return head
    return _number_in(phrase, stressed) or phrase


def _number_in(phrase: str, stressed: Collection[str]) -> str | None:
    """Returns the one number that a phrase gives as the answer, if it is clear which that is."""
    numbers, words = NUMBER.findall(_POWER_OF_UNIT.sub("", phrase)), WORD.findall(_NAMED_PART.sub("", phrase))
    is_name = all(word[0].isupper() for word in words)  # as are Apollo 11 and July 4, 1776, and any formula
    if not numbers or (is_name and numbers[0] != phrase):
        return None
    main = _POWER_OF_UNIT.sub("", _ASIDE.sub("", phrase))
    candidates = [number for number in numbers if number in stressed] or NUMBER.findall(main) or numbers
    return _bare(candidates[0]) if len(set(candidates)) == 1 else None


def _unannounced(text: str, stressed: Collection[str]) -> str | None:
    last_line = text.rpartition("\n")[2].replace("**", "").strip().removesuffix(".")
    if (chosen := option(last_line)) and (last_line == text.removesuffix(".") or not chosen[1]):
        return last_line
    if _SHORT_REPLY.fullmatch(reply := text.strip("*.!")):
        return reply
    # The last number of \frac{1}{2} is not its value.
    formulas = [found for found in _MATH.finditer(last_line) if not re.search(r"\d", last_line[found.end() :])]
    formula = formulas[-1][1] or formulas[-1][2] if formulas else last_line
    if _COMMAND.search(value := formula.rpartition("=")[2].strip()) and not WORD.search(_NAMED_PART.sub("", value)):
        return value
    if re.search(r"= ?\S+ or \w ?=", last_line) and (listed := _listed(last_line[last_line.index("=") :])):
        return listed
    if len(bold := set(NUMBER.findall(last_line)) & set(stressed)) == 1 and "=" not in last_line:
        return _bare(bold.pop())
    terms = [term for term in _POWER_OF_UNIT.sub("", text).split() if re.search(r"\d", term)]
    if terms and re.search(r"\\(?:sqrt|[dt]?frac|pi)|\^|\d,\d\d?(?!\d)", terms[-1]):
        return terms[-1].rpartition("=")[2].strip("$.,")
    if not (numbers := list(NUMBER.finditer(text := _POWER_OF_UNIT.sub("", text)))):
        return None
    return _bare(numbers[-1][0]) + (scale[0] if (scale := _SCALE.match(text, numbers[-1].end())) else "")


def _bare(number: str) -> str:
    return number.replace("$", "")
