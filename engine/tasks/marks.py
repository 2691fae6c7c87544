"""The places where a reply marks its answer. What is marked there, each task reads in its own way."""

import re
from collections import deque
from itertools import islice
from typing import Literal, NamedTuple, cast

from branchwise.engine.tasks.boxes import last_boxes
from branchwise.engine.tasks.prose import EMPHASIS
from branchwise.engine.tasks.thought import without_thought

_MOST_MARKS = 32
_CONTEXT = 60  # characters before an announcement that can withdraw it
_WORKING = ("Let us ", "Let's ", "Let me ", "First, ", "To find ", "To solve ", "To answer ", "We need ")
_OPENING, _CLOSING = "<answer>", "</answer>"

_CONTROL_TOKEN = re.compile(r"<[|\uff5c][\w\u2581/]{1,40}[|\uff5c]>|<(?:/s|eos|end_of_turn|turn\|)>|(?i:</?answer>)")
_NEW_QUESTION = re.compile(
    r"(?:\n[#* ]{0,8}|\. )(?:(?:Question|Problem)(?: \d+)?|Q|Human|User)\**:|\n#+ (?:Question|Problem) \d"
)
_ANNOUNCEMENT = re.compile(
    r"""(?:
      (?P<field> "(?:final_)?answer": )
    | (?P<announcement> \b(?:answer(?:[ ]to[ ]\w+[ ](?:question|problem)|[ ]here)?,?(?:[ ]therefore,?)?[ ]is
                          | answers[ ]are | (?:correct|right|best)[ ](?:option|choice)[ ]is)\b )
    | (?P<aside> \banswer[ ](?:would|should|must|will|(?:seems|appears)[ ]to)[ ]be\b )
    | (?P<label> \b(?:answers?|(?:correct|right|best)[ ](?:option|choice))\*{0,3}[ ]?[:\uff1a]
               | ^[#*\[ ]{0,8}(?:final[ ])?answer(?:\]|\**[ ]*$|[ ][-=\u2013\u2014][ ])
               | ^(?-i:A):(?![^\n]*+\n++B:) | <answer> )
    | (?P<marker> (?<!\S)\#{4}(?!\#)(?=[^\n]*+\s*+\Z|[ ]*+[-$\d,./]++[ ]*+$) )  # GSM8K's. A heading has text under it
    ) (?:[\s:\u2026]|\.(?:[ ]?\.)+|\*++(?=[\s:]))*+""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
# Ends the words before an answer that is only spoken of: "A common wrong answer is", "Many think the answer is".
_SPOKEN_OF = re.compile(
    r"(?i)(?:\b(?:(?<!no, )(?<!wait, )th(?:is|at)|wrong|incorrect|common|tempt\w+|mistaken|naive|popular|intuitive)"
    r"(?: final| to)? |\b(?:each|every|per|his|her|their) (?:\w+ )?|(?:\b(?:if|whether|unless|suppose|assum\w+)"
    r"|(?:n't|\b(?:not|some|many|might|may|people|students)) (?:\w+ )?(?:think|say|believe|mean|guess))"
    r"(?: that)? the (?:\w+ )?"
    r"|\b(?:(?:verif|check|confirm)\w*|(?:to|let's|let us) (?:find|get)) (?:the|my|our) (?:final )?)\Z"
)
# Starts words that describe an answer and do not state one: "consistent with the diagram", "the query above".
_DESCRIPTION = re.compile(
    r"(?:(?:\w+ly|also|indeed|therefore|thus) )?(?:consistent|correct|reasonable|valid|verified|confirmed|plausible"
    r"|accurate|unique|supported|based|obtained|derived|found|given|shown|expressed|rounded|not|between|divisible"
    r"|\w+ than|a multiple|in (?:line|agreement|simplest|lowest)|right(?=[.,])|the same|as follows"
    r"|the (?:\w+ )?(?:above|below|following))\b"
    r"|[^\n.]{1,60}, (?:but \w+|which) is (?:wrong|incorrect)"
)

Kind = Literal["box", "tags", "announcement", "label", "field", "marker", "aside"]


class Mark(NamedTuple):
    """`text` is what a box or a pair of tags holds, or all that follows an announcement.

    A `label` is such as `Answer:`, a `field` is one of JSON, and an `aside` may or may not state the answer.
    """

    kind: Kind
    text: str
    before: str = ""
    after: str = ""  # a box
    parts: tuple[str, ...] = ()  # of boxes that are listed together


def reply_of(response: str) -> str:
    """Returns a response without its thought, its control tokens, or a new turn or question that it runs on into."""
    reply = _first_turn(without_thought(response))
    for question in islice(_NEW_QUESTION.finditer(reply), 8):
        if any(mark.kind != "aside" for mark in marks(reply[: question.start()])):
            return reply[: question.start()]
    return reply


def marks(reply: str) -> list[Mark]:
    """Returns the marks in the order in which they count: tags, a box, and announcements from the last to the first."""
    head, closed, tail = reply.rpartition(_CLOSING)
    before, opened, inside = head.rpartition(_OPENING)
    if not (closed and opened):
        found = [*_boxed(reply), *_announced(reply)]
    else:
        found = [*_boxed(inside), *_announced(inside), Mark("tags", inside.strip(), before)]
        found += [*_boxed(outside := f"{before}\n{tail}"), *_announced(outside)]
    return sorted((mark for mark in found if mark.text.strip()), key=lambda mark: mark.kind == "aside")


def _first_turn(text: str) -> str:
    pieces, start = [], 0
    for token in _CONTROL_TOKEN.finditer(text):
        pieces.append(text[start : token.start()])
        start, name = token.end(), token[0].strip("<|\uff5c>").lower()
        if name in ("answer", "begin_of_box", "/answer", "end_of_box"):
            pieces.append(_OPENING if name in ("answer", "begin_of_box") else _CLOSING)
        elif token.start() and (name in ("/s", "turn", "return") or "end" in name or name.startswith("eo")):
            return "".join(pieces)
    return "".join(pieces) + text[start:]


def _boxed(text: str) -> list[Mark]:
    if not (boxes := last_boxes(text)):
        return []
    parts = tuple(dict.fromkeys(box.text for box in boxes))
    return [Mark("box", ", ".join(parts), text[: boxes[0].start], text[boxes[-1].end :], parts)]


def _announced(text: str) -> list[Mark]:
    for _ in range(2):  # one emphasis may hold another
        text = EMPHASIS.sub(lambda span: span[2] if _ANNOUNCEMENT.search(span[2]) else span[0], text)
    found = []
    for words in reversed(deque(_ANNOUNCEMENT.finditer(text), _MOST_MARKS)):
        before, claim, kind = text[: words.start()], text[words.end() :].partition(_CLOSING)[0], words.lastgroup
        is_mention = words[0].startswith(_OPENING) and claim.startswith(("tag", "and ", "`"))
        heads_working = kind == "label" and claim.startswith(_WORKING) and "\n" in claim.strip()
        if not (is_mention or heads_working or _SPOKEN_OF.search(before[-_CONTEXT:])):
            described = kind == "announcement" and _DESCRIPTION.match(claim)
            found.append(Mark("aside" if described else cast(Kind, kind), claim, before))
    return found
