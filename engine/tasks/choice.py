"""Multiple choice: the answer is an option's letter, or several."""

from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import Self

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.marks import Mark, marks, reply_of
from branchwise.engine.tasks.math.equivalence import equivalent, plain, plainly_equivalent
from branchwise.engine.tasks.math.extraction import final_answer, stated_answer
from branchwise.engine.tasks.math.normalization import normalize
from branchwise.engine.tasks.math.words import is_phrase, spelling
from branchwise.engine.tasks.options import letters, listed_options, option, option_chosen_in
from branchwise.engine.tasks.prose import NEGATIONS, first_clause, sentences, words_of
from branchwise.engine.tasks.task import Cue, Task

_LONGEST = 2000  # characters that are read after an announcement, and at each end of a reply with none


@dataclass(frozen=True)
class Choice(Task):
    """Once it is given the question, an option's text stands for its letter, and nothing else is an answer."""

    options: tuple[str, ...] = field(default=(), repr=False, kw_only=True)  # set by `given`

    def given(self, question: str) -> Self:
        return replace(self, options=tuple(listed_options(question).values()))

    def cue(self, response: str) -> Cue | None:
        reply = reply_of(response)
        stated = self._marked([mark for mark in marks(reply) if mark.kind != "aside"])
        is_bare = len(lines := _lines(reply[:_LONGEST])) == 1 and self._alone(lines[0])
        return None if stated or is_bare else Cue(choices=tuple(self._listed))

    def extract(self, response: str) -> str | None:
        reply = reply_of(response)
        found = marks(reply)
        if (marked := self._marked(found)) is not None:
            return marked or None
        if letter := self._unmarked(reply):
            return letter
        answer = final_answer(response)
        if not self.options:
            return answer
        return self._by_value(answer) if answer and not self._letters_in(reply.strip().rpartition("\n")[2]) else None

    def same(self, first: str, second: str) -> bool:
        return first == second or (not self.options and equivalent(first, second))

    def is_correct(self, problem: Problem, response: str) -> bool:
        task = self.given(problem.question)
        answer = task.extract(response)
        return answer is not None and any(
            answer == (chosen_letters(gold) or task._by_text(gold)) for gold in problem.answers
        )

    @property
    def _listed(self) -> dict[str, str]:
        return dict(zip(ascii_uppercase, self.options, strict=False))

    def _marked(self, found: list[Mark]) -> str | None:
        """Returns the letters of the first mark that names any, and an empty text if it wavers between them."""
        values = []
        for mark in found:
            text = normalize(mark.text[:_LONGEST])
            if mark.kind == "label" and _reviews(_lines(text)):
                continue
            claim = text if mark.kind == "box" else first_clause(text)
            if letter := self._named(claim):
                return letter
            if mark.kind == "aside" or (mark.kind == "label" and self._closes(_lines(mark.text[-_LONGEST:]))):
                continue
            if " or " in claim and len(self._letters_in(claim)) > 1:
                return ""
            values.append(stated_answer([mark._replace(after="")]) or "")
            if letter := self._named(values[-1]) or self._in_words(mark, claim):
                return letter
        return next(filter(None, map(self._by_value, filter(None, values[:2]))), None)

    def _in_words(self, mark: Mark, claim: str) -> str | None:
        """Reads `B as it is the largest`, and `the planet Jupiter` unless that is the first line of a working."""
        if mark.kind == "box":
            return None
        letter = claim.lstrip("[(*")[:1]
        if self._letters_in(claim) == {letter} and NEGATIONS.isdisjoint(words_of(claim)[:4]):
            return letter
        return self._concluded(claim) if mark.kind == "announcement" or "\n" not in mark.text.strip() else None

    def _unmarked(self, reply: str) -> str | None:
        """Takes an option that closes the reply, is called right, opens the reply, or ends its last sentence."""
        ending, opening = _lines(reply[-_LONGEST:]), _lines(reply[:_LONGEST])
        closing = sentences(ending[-1])[-1]
        chosen = (option_chosen_in(each) for line in reversed(opening + ending) for each in reversed(sentences(line)))
        return (
            self._closes(ending)
            or next((letter for letter in chosen if letter and self._is_listed(letter)), None)
            or self._opens(opening)
            or (None if option(ending[-1]) else self._concluded(closing, anywhere=[closing] == opening))
        )

    def _opens(self, lines: list[str]) -> str | None:
        if _reviews(lines):
            return None
        if letter := self._alone(lines[0]):
            return letter
        first = first_clause(lines[0])
        starts_list = _labels(lines)[:2] == ["A", "B"]
        return None if starts_list or not NEGATIONS.isdisjoint(words_of(first)) else self._named(first)

    def _closes(self, lines: list[str]) -> str | None:
        """Returns the option on the last line, unless that line is the next in a list of options."""
        letter = self._alone(lines[-1])
        in_list = lines[1:] and option(lines[-2]) and _labels(lines[-1:]) and letter not in _labels(lines[:-1])
        return None if in_list else letter

    def _alone(self, line: str) -> str | None:
        """Returns the option that is all of a line: its letter, its text, or both."""
        letter, text = self._named(line), (option(line) or ("", ""))[1]
        return None if text and self.options and self._by_text(text) != letter else letter

    def _named(self, claim: str) -> str | None:
        """Returns the letters that a few words give, or the letter of the option whose text they are."""
        claim = claim.strip("*_\"'`<>{} .!") if "\\" not in claim else claim
        letter, _, rest = claim.partition(" ")
        if len(letter) == 1 and rest and self._by_text(rest) == letter:
            return letter
        named, spelled = chosen_letters(claim), self._by_text(claim)
        if named and self._is_listed(named) and not (spelled and len(claim) > 1 and not option(claim)):
            return named
        return spelled

    def _concluded(self, sentence: str, anywhere: bool = False) -> str | None:
        """Returns the option in which a sentence ends, by its letter or its text, if the sentence names no other."""
        if not NEGATIONS.isdisjoint(words_of(sentence)):
            return None
        spelled = f" {spelling(sentence)} "
        texts = {letter: f" {spelling(text)} " for letter, text in self._listed.items() if is_phrase(text)}
        found = {letter: text for letter, text in texts.items() if text in spelled}
        named = {letter for letter, text in found.items() if not any(text in other != text for other in found.values())}
        if len(named := named | self._letters_in(sentence)) != 1:
            return None
        letter = named.pop()
        endings = (f" {letter.lower()} ", texts.get(letter, "\n"))
        return letter if anywhere or spelled.endswith(endings) or f"{letter})" in sentence else None

    def _letters_in(self, text: str) -> set[str]:
        """A capital A or I before a word is taken for a word."""
        words = text.split()
        return {
            letter
            for word, following in zip(words, [*words[1:], ""], strict=False)
            if len(letter := word.strip("*_.,;:()[]")) == 1 and letter.isupper() and self._is_listed(letter)
            if word not in ("A", "I") or following in ("", "or", "and", "is", "as")
        }

    def _is_listed(self, named: str) -> bool:
        return not self.options or set(named) <= self._listed.keys()

    def _by_text(self, answer: str) -> str | None:
        exact = [letter for letter, text in self._listed.items() if text == answer]
        return _only(exact or [letter for letter, text in self._listed.items() if plainly_equivalent(text, answer)])

    def _by_value(self, answer: str) -> str | None:
        """Only here, where no letter, text or number has settled it, are formulas compared by algebra."""
        if (letter := self._by_text(answer)) or is_phrase(answer) or chosen_letters(answer):
            return letter
        return _only([letter for letter, text in self._listed.items() if equivalent(text, answer)])


def chosen_letters(answer: str) -> str | None:
    """Returns `B` for `(b) Paris`, and `AC` for `C and A`."""
    text = plain(answer)
    if several := letters(text) or (len(text) > 1 and set(text) <= set("ABCDEFGHIJ") and frozenset(text)):
        return "".join(sorted(several))
    found = option(text.upper() if len(text) == 1 else text)
    return found[0] if found else None


def _lines(text: str) -> list[str]:
    lines = (line.lstrip("#> ").removeprefix("- ").strip() for line in normalize(text).split("\n"))
    return [line for line in lines if line.strip("-")] or [""]


def _labels(lines: list[str]) -> list[str]:
    """Returns the letters of the lines that start with an option and go on."""
    return [found[0] for line in lines if (found := option(line)) and found[1]]


def _reviews(lines: list[str]) -> bool:
    """Says whether the lines start to go through the options one by one."""
    return _labels(lines[:2]) == ["A", "B"]


def _only(found: list[str]) -> str | None:
    return found[0] if len(found) == 1 else None
