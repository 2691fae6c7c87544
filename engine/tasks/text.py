"""Text that must match as a whole: a short fact, a name, a query, or JSON."""

import json
import re
import unicodedata
from dataclasses import dataclass
from itertools import takewhile

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.fences import fenced_blocks
from branchwise.engine.tasks.marks import Mark, marks, reply_of
from branchwise.engine.tasks.math.equivalence import plain
from branchwise.engine.tasks.prose import EMPHASIS, first_clause, sentences, without_emphasis, words_of
from branchwise.engine.tasks.task import Cue, Task
from branchwise.engine.tasks.thought import without_thought

_BARE_WORDS = 8  # the most in a reply that is its own answer
_VERBS = frozenset({"is", "are", "was", "were", "has", "have", "it's", "that's"})
_LINKS = frozenset({"of", "the", "and", "in", "on", "to", "de", "da", "van", "von"})

# Signs of code or a formula, or the start of a query.
_CODE = re.compile(
    r"[=<>{}\[\]|\\^+]|\w[(*_]\w|\w\(\)| \* | --?[a-z]|\b\w - \w\b"
    r"|(?i:\A(?:select\s(?s:.*)\sfrom|insert into|delete from)\s)"
)
# All punctuation but a number's sign, point or separator, and the signs that are read as words.
_PUNCTUATION = re.compile(
    r"(?P<joins>(?<=\d),(?=\d{3}\b)|['\u2019]|(?<=\b[^\W\d])\.(?: (?=\w\.))?(?=\w\b))"
    r"|(?P<kept>(?<!\w)[-.](?=\d)|(?<=\d)[.,:](?=\d)|[#%&@/]|(?<=\d)!)|[^\w\s]|_"
)
_COMMENT = re.compile(r" \([^()]*\)$|, (?:the|an?) | [-\u2013\u2014] ")


@dataclass(frozen=True)
class Text(Task):
    """Without `ignore_case`, articles and punctuation count too."""

    ignore_case: bool = True
    is_cued = False  # a few words cannot stand for a whole text

    def cue(self, response: str) -> Cue | None:
        reply = reply_of(response).strip()
        if any(mark.kind != "aside" for mark in _marks(reply)) or fenced_blocks(reply):
            return None
        is_exact = reply.startswith(("{", "[")) or _CODE.match(reply)
        return None if is_exact or _is_bare(reply) else Cue()

    def extract(self, response: str) -> str | None:
        """Takes what the reply marks as its answer, else its last block of code, else the whole reply."""
        return next(iter(_readings(response)), None)

    def same(self, first: str, second: str) -> bool:
        return self.canonical(first) == self.canonical(second)

    def is_correct(self, problem: Problem, response: str) -> bool:
        golds = set(map(self.canonical, problem.answers))
        return any(self.canonical(reading) in golds for reading in _readings(response))

    def canonical(self, text: str) -> str:
        """Returns JSON in one layout, a phrase as its words, and other text without the marks around it."""
        text = unicodedata.normalize("NFC", text.strip())
        try:
            if isinstance(value := json.loads(text), dict | list):
                return json.dumps(value, sort_keys=True)
        except (ValueError, RecursionError):
            pass
        text = " ".join(text.split()).rstrip(".; ") or text
        for mark in ("**", '"', "'", "`"):
            if text.startswith(mark) and text.endswith(mark) and text.strip(mark):
                text = text[len(mark) : -len(mark)].rstrip(".; ")
        if not self.ignore_case:
            return text
        return (text if _CODE.search(without_emphasis(text)) else _words(text) or text).casefold()


def _is_bare(reply: str) -> bool:
    """Says whether a reply is a name or a short phrase, and no sentence."""
    words = reply.split()
    if len(words) == 1 and not reply.endswith(":"):
        return True
    if "\n" in reply or not 0 < len(words) <= _BARE_WORDS or reply.endswith(":") or _VERBS & set(words_of(reply)):
        return False
    is_name = not any(word.islower() and word not in _LINKS for word in words)
    return is_name or len(words) <= 2 or (len(words) <= 4 and not reply.endswith((".", "!")))


def _words(phrase: str) -> str:
    """Returns a phrase without its punctuation, `the`, and an `a` in front. That of `vitamin A` stays."""
    words = _PUNCTUATION.sub(_in_place_of, phrase.casefold()).split()
    if len(words) > 1 and words[0] in ("a", "an") and len(words[1]) > 1:
        del words[0]
    return " ".join(word for word in words if word != "the")


def _in_place_of(sign: re.Match[str]) -> str:
    if sign["joins"]:
        return ""
    return sign[0] if sign["kept"] or not unicodedata.category(sign[0]).startswith("P") else " "


def _readings(response: str) -> list[str]:
    """Returns the answer, and then the longer texts that it was cut from, since a title may hold a stop or a comma."""
    reply = reply_of(response)
    found, blocks = _marks(reply), fenced_blocks(reply)
    if found and not (blocks and found[0].kind == "aside"):
        readings = _marked(found[0]) + [mark.text for mark in found if mark.kind == "tags"]
    else:
        labelled = [block for block in blocks if block.language not in ("", "text", "output")]
        readings = [block.text for block in (labelled or blocks)[-1:]]
    return [text for reading in (*readings, reply, without_thought(response)) if (text := reading.strip())]


def _marks(reply: str) -> list[Mark]:
    """Leaves out the marks inside JSON or a block of code, which are part of the answer."""
    if reply.lstrip().startswith(("{", '["')):
        return []
    return [mark for mark in marks(reply) if mark.kind != "field" and not f"\n{mark.before}".count("\n```") % 2]


def _marked(mark: Mark) -> list[str]:
    if mark.kind == "box":
        return [plain(mark.text), mark.text]
    first, *rest = mark.text.strip().split("\n")
    if (first.startswith(("```", "~~~")) or first.endswith(":")) and (blocks := fenced_blocks(mark.text)):
        return [blocks[0].text]
    if mark.kind == "tags":
        return [mark.text]
    if more := list(takewhile(_continues, rest)):
        return ["\n".join([first, *more]), first]
    stressed = EMPHASIS.match(first)
    if stressed and not first[stressed.end() :].lstrip(", ").startswith(("and ", "or ", "*")):
        return [stressed[2], first]
    if _CODE.search(clause := first_clause(without_emphasis(first))):
        return [first, clause]
    return [_COMMENT.split(clause, maxsplit=1)[0].strip("*"), clause, sentences(first)[0], first]


def _continues(line: str) -> bool:
    """Says whether a line carries an announced answer on, as one of a query does, and is no remark or new label."""
    words = line.split()
    if not words or line.startswith(("```", "(", "*")):
        return False
    is_sentence = len(words) > 1 and words[0].istitle()
    return not (line[0].isupper() and (is_sentence or ":" in words[0]))
