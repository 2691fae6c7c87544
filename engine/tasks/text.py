"""Text that must match as a whole: a name, a label, a query, or JSON."""

import json
import re
import unicodedata
from dataclasses import dataclass

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.fences import fenced_blocks
from branchwise.engine.tasks.math.boxes import last_boxed
from branchwise.engine.tasks.task import Task
from branchwise.engine.tasks.thought import without_thought

_ANNOUNCEMENT = re.compile(r"(?im)<answer>|^[#* ]{0,8}(?:final )?answer\**:\**|\b(?:the|my) (?:final )?answer is\b:?")


@dataclass(frozen=True)
class Text(Task):
    ignore_case: bool = True

    def extract(self, response: str) -> str | None:
        """Takes the last block of code, else what is boxed or announced, else the whole reply."""
        reply = without_thought(response)
        if blocks := fenced_blocks(reply):
            labelled = [block for block in blocks if block.language not in ("", "text", "output")]
            return (labelled or blocks)[-1].text.strip() or None
        if boxed := last_boxed(reply):
            return re.sub(r"\\text\{([^{}]*)\}", r"\1", boxed.text)
        *before, answer = _ANNOUNCEMENT.split(re.sub(r"(?im)^\*\*((?:final )?answer:.*)\*\*$", r"\1", reply))
        if before:
            answer = re.split(r"</answer>|\n\n|(?<=\.)\n", answer.strip())[0]
        return answer.strip() or None

    def same(self, first: str, second: str) -> bool:
        return self._canonical(first) == self._canonical(second)

    def is_correct(self, problem: Problem, response: str) -> bool:
        answer = self.extract(response)
        return answer is not None and self.same(problem.answer, answer)

    def _canonical(self, text: str) -> str:
        """Leaves out JSON's layout and order of keys, or else spacing, a closing stop and the marks around the text."""
        text = unicodedata.normalize("NFC", text.strip())
        try:
            if isinstance(value := json.loads(text), dict | list):
                return json.dumps(value, sort_keys=True)
        except (ValueError, RecursionError):
            pass
        text = " ".join(text.split()).rstrip(".; ")
        if marked := re.fullmatch(r"""(\*\*|["'`])(.+)\1""", text):
            text = marked[2].rstrip(".; ")
        return text.casefold() if self.ignore_case else text
