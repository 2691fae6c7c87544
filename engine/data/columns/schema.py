"""How rows become problems: what the user has set, and what the file as a whole shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from branchwise.engine.data.columns.answers import AnswerLists, lists_of_numbers, read_answers
from branchwise.engine.data.columns.choices import OptionsBy, read_options, shuffled_options
from branchwise.engine.data.columns.columns import Columns, require, text, verbatim
from branchwise.engine.data.columns.gold import Gold, final
from branchwise.engine.data.columns.notation import DecimalMark
from branchwise.engine.data.columns.programs import read_tests
from branchwise.engine.data.columns.question import read_question
from branchwise.engine.data.columns.roles import Roles
from branchwise.engine.data.columns.tools import read_conversation, read_gold_calls
from branchwise.engine.data.readers import Row
from branchwise.engine.tasks.auto import Auto
from branchwise.engine.tasks.calls import Calls
from branchwise.engine.tasks.choice import Choice
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.grading import base_task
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

    @property
    def base(self) -> Task:
        return base_task(self.task)

    @property
    def interprets_gold(self) -> bool:
        return isinstance(self.base, Math | Choice | Auto)

    @property
    def needs_gold(self) -> bool:
        """The user's own code gets the whole row, and may want no answer from it."""
        return self.interprets_gold or self.base is self.task

    def question(self, row: Row) -> tuple[list[str], str]:
        """Returns the names of the columns that it takes, and the row's question."""
        if isinstance(self.base, Calls):
            return read_conversation(row, self.columns, self.template)
        role = "code_question" if isinstance(self.base, Code) else "question"
        return read_question(row, self.columns, self.template, role)

    def gold(self, row: Row, seed: str | None = None) -> Gold:
        """`seed` shuffles options that come as right and wrong ones. With none, they are not read as options."""
        column, lists = self.columns.answer, self.answer_lists or (None if self.needs_gold else "whole")
        if isinstance(self.base, Code):
            tests = read_tests(row, column, self.base.public_tests)
            return Gold(row.where, ", ".join(tests.columns), (tests.hidden.dumps(),), None, tests)
        if isinstance(self.task, Calls):
            name, calls = read_gold_calls(row, column)
            return Gold(row.where, name, (calls,) if calls else (), None)
        options = read_options(row)
        read = final if self.interprets_gold else text if isinstance(self.base, Label) else verbatim
        cell = read_answers(row, "answer", column, read, lists)
        options = options or (None if seed is None else shuffled_options(row, column, seed))
        if options and self.interprets_gold:
            if options.right:
                return Gold(row.where, cell.name if cell else options.column, (options.right,), options)
            if not (column or (cell and cell.value and cell.name != options.column)):
                cell = read_answers(row, "choice", None, read, lists) or cell
        name, answers = cell or (require(row, "answer", column) if column or self.needs_gold else ("", ()))
        return Gold(row.where, name, answers, options)

    def fitted(self, rows: Sequence[Row], response: str | None = None) -> "Schema":
        """Fills in what no single row shows. Saved responses have a `response`: its column, or empty for the usual."""
        if isinstance(self.base, Code | Calls) or not rows:
            return self
        roles = Roles(rows, self.columns, self.template, response)
        answer = self.columns.answer or (roles.answer() if self.needs_gold or isinstance(self.base, Label) else None)
        question = self.columns.question or roles.question(answer)
        lists = self.answer_lists or (lists_of_numbers(rows, answer) if self.needs_gold else None)
        return replace(self, columns=replace(self.columns, question=question, answer=answer), answer_lists=lists)
