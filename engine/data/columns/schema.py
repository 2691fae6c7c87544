"""How rows become problems: what the user has set, and what the file as a whole shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from branchwise.engine.data.columns.answers import AnswerLists, lists_of_numbers
from branchwise.engine.data.columns.choices import OptionsBy
from branchwise.engine.data.columns.columns import Columns
from branchwise.engine.data.columns.notation import DecimalMark
from branchwise.engine.data.columns.question import read_question
from branchwise.engine.data.columns.roles import Roles
from branchwise.engine.data.columns.targets import base_task, needs_gold
from branchwise.engine.data.columns.tools import read_conversation
from branchwise.engine.data.readers import Row
from branchwise.engine.tasks.calls import Calls
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.label import Label
from branchwise.engine.tasks.math import Math
from branchwise.engine.tasks.task import Task


@dataclass(frozen=True)
class Schema:
    columns: Columns = field(default_factory=Columns)
    template: str | None = None
    task: Task = field(default_factory=Math)
    seed: int = 0  # for shuffling options
    answer_lists: AnswerLists | None = None
    decimal_mark: DecimalMark | None = None
    options_by: OptionsBy | None = None

    def question(self, row: Row) -> tuple[list[str], str]:
        """Returns the names of the columns that it takes, and the row's question."""
        if isinstance(task := base_task(self.task), Calls):
            return read_conversation(row, self.columns, self.template)
        return read_question(
            row, self.columns, self.template, "code_question" if isinstance(task, Code) else "question"
        )

    def fitted(self, rows: Sequence[Row], response: str | None = None) -> "Schema":
        """Fills in what no single row shows. Saved responses have a `response`: its column, or empty for the usual."""
        task = base_task(self.task)
        if isinstance(task, Code | Calls) or not rows:
            return self
        roles, wants_gold = Roles(rows, self.columns, self.template, response), needs_gold(self.task)
        answer = self.columns.answer or (roles.answer() if wants_gold or isinstance(task, Label) else None)
        question = self.columns.question or roles.question(answer)
        lists = self.answer_lists or (lists_of_numbers(rows, answer) if wants_gold else None)
        return replace(self, columns=replace(self.columns, question=question, answer=answer), answer_lists=lists)
