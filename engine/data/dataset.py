"""Where problems come from, and which of them are for training and which for testing."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from random import Random
from typing import Any, Literal, cast

from branchwise.engine.data.builtin import builtin_problems
from branchwise.engine.data.columns import MAX_PROBLEMS, Columns, Schema, header_names, parse_problems
from branchwise.engine.data.columns.answers import AnswerLists
from branchwise.engine.data.columns.choices import OptionsBy
from branchwise.engine.data.columns.columns import require
from branchwise.engine.data.columns.notation import DecimalMark
from branchwise.engine.data.columns.problems import limited
from branchwise.engine.data.columns.roles import HINTS
from branchwise.engine.data.inference import Inferred, find_labels, infer_task
from branchwise.engine.data.readers import Row, make_row, read_rows
from branchwise.engine.data.splits import is_held_out, side
from branchwise.engine.errors import InputError, first_line, require_positive
from branchwise.engine.problem import Problem, family
from branchwise.engine.tasks.calls import Calls
from branchwise.engine.tasks.choice import Choice
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.label import Label
from branchwise.engine.tasks.math import Math
from branchwise.engine.tasks.task import Task

Split = Literal["train", "test", "all"]

_BUILTIN_SIZES = {"train": 56, "test": 40, "all": 96}  # what `make run` gets through in minutes on two cores
_HARD_SHARE = 0.75  # so that the default model is often wrong, and a verifier has something to learn


@dataclass(frozen=True)
class HubData:
    id: str | None = None
    subset: str | None = None
    test: str = "test"
    train: str | None = None  # the data set's own training split, if it has one


@dataclass(frozen=True)
class DataConfig:
    """The problems of `path` if it is set, else those of `hub.id`, else the built-in ones."""

    path: str | None = None
    train_path: str | None = None
    hub: HubData = field(default_factory=HubData)
    columns: Columns = field(default_factory=Columns)
    split: Split | None = None
    test_fraction: float = 0.25
    limit: int | None = None
    seed: int = 0  # of the built-in problems, and of shuffled options
    encoding: str | None = None
    template: str | None = None
    header: tuple[str, ...] | None = None
    sheet: str | None = None
    answer_lists: AnswerLists | None = None
    decimal_mark: DecimalMark | None = None
    options_by: OptionsBy | None = None
    answers_path: str | None = None
    hard_share: float | None = None  # of the built-in problems
    shuffle: bool = False

    def __post_init__(self) -> None:
        require_positive("data", limit=self.limit)
        if not 0.01 <= self.test_fraction <= 0.99:
            raise InputError(f"data.test_fraction must be from 0.01 to 0.99, not {self.test_fraction}.")
        if not 0 <= (self.hard_share or 0) <= 1:
            raise InputError(f"data.hard_share must be from 0 to 1, not {self.hard_share}.")
        if self.template and self.columns.question:
            raise InputError("data.template and data.columns.question both build the question. Set one of them.")
        if self.train_path and not self.path:
            raise InputError("data.train_path goes with data.path, which names the test problems. Set both.")

    @property
    def name(self) -> str:
        if self.path:  # most files are called test.jsonl, so the folder says more
            path = Path(self.path.removesuffix(".gz")).absolute()
            return f"{path.parent.name}/{path.stem}"
        return self.hub.id.rpartition("/")[2] if self.hub.id else "builtin"

    @property
    def has_own_split(self) -> bool:
        return bool(self.train_path if self.path else self.hub.train if self.hub.id else True)

    @property
    def evaluation_split(self) -> Split:
        """A file with no training file beside it is evaluated whole."""
        return self.split or ("test" if self.has_own_split else "all")

    def schema(self, task: Task) -> Schema:
        return Schema(
            self.columns, self.template, task, self.seed, self.answer_lists, self.decimal_mark, self.options_by
        )

    def rows(self, path: Path, more_names: Iterable[str | None] = ()) -> Iterator[Row]:
        names = header_names(*self.columns.names, *re.findall(r"\{([^{}]+)\}", self.template or ""), *more_names)
        rows = read_rows(
            path.expanduser(), names, encoding=self.encoding, header=self.header, sheet=self.sheet, hints=HINTS
        )
        answers = self._answers_of(path)
        return _joined(rows, read_rows(answers, names), self.columns.id) if answers else rows

    def _answers_of(self, path: Path) -> Path | None:
        """Returns the second file of a set that keeps its answers apart. BFCL's is in a folder beside the first."""
        if self.answers_path and path != Path(self.train_path or ""):
            return Path(self.answers_path).expanduser()
        return beside if (beside := path.expanduser().parent / "possible_answer" / path.name).is_file() else None

    def infer_task(
        self, rows: Sequence[Row] | None = None, *, response: str | None = None, own_grader: bool = False
    ) -> Inferred:
        """Says what task the problems are of, whatever the split and the limit. Given `rows`, it judges those.

        For rows of saved responses, `response` is the name of their column, or empty if that is a usual one.
        """
        if rows is None and not (self.path or self.hub.id):
            return Inferred("math", "the built-in problems are arithmetic")
        return cast(Inferred, self._judge(infer_task, rows, response, own_grader))

    def labels(self, rows: Sequence[Row] | None = None, *, response: str | None = None) -> tuple[str, ...]:
        """Returns the distinct gold answers, for `task=label`, of what `infer_task` would judge."""
        return () if rows is None and not (self.path or self.hub.id) else self._judge(find_labels, rows, response)

    def _judge(self, judge: Callable[..., Any], rows: Sequence[Row] | None, *options: Any) -> Any:
        if rows is not None:
            return judge([rows], self.schema(Math()), *options)
        paths = [Path(path).expanduser() for path in (self.path, self.train_path, self.answers_path) if path]
        states = [(path.absolute(), path.stat().st_mtime_ns, path.stat().st_size) for path in paths if path.exists()]
        return replace(self, split=None, limit=None)._judge_files(judge, tuple(states), *options)

    @lru_cache(maxsize=32)  # noqa: B019  # a run asks many times, and `_states` changes when a file does
    def _judge_files(self, judge: Callable[..., Any], _states: object, *options: Any) -> Any:
        files = [limited(self._rows_of(training)) for training in (False, True) if self.has_own_split or not training]
        return judge(files, self.schema(Math()), *options)

    def load(
        self, split: Split, limit: int | None = None, *, allow_none: bool = False, task: Task | None = None
    ) -> list[Problem]:
        limit, schema = limit or self.limit, self.schema(task or Math())
        if not (self.path or self.hub.id):
            if self.template or isinstance(schema.base, Code | Choice | Label | Calls):
                raise InputError(
                    "The built-in problems are plain arithmetic. For this task or template, set data.path."
                )
            return self._builtin(split, limit or _BUILTIN_SIZES[split])
        problems = parse_problems(self._rows_of(training=False), schema)
        if split != "all" and not self.has_own_split:
            problems = side(problems, split == "test", self.test_fraction)
        elif split == "train":
            tested = {family(problem.question) for problem in problems}
            training = parse_problems(self._rows_of(training=True), schema)
            problems = [problem for problem in training if family(problem.question) not in tested]
        if not (problems or allow_none):
            raise InputError(
                f"No problem of {self.name} falls on the {split} side, since those that differ only in names and "
                "numbers stay together. Add other kinds of problem, or change data.test_fraction."
            )
        if self.shuffle:
            Random(self.seed).shuffle(problems)
        return problems[:limit]

    def _builtin(self, split: Split, count: int) -> list[Problem]:
        if count > MAX_PROBLEMS:
            raise InputError(f"At most {MAX_PROBLEMS} built-in problems can be made, not {count}.")
        made = builtin_problems(self.seed, _HARD_SHARE if self.hard_share is None else self.hard_share)
        if split != "all":
            made = (each for each in made if is_held_out(each.question, self.test_fraction) == (split == "test"))
        return list(itertools.islice(made, count))

    def _rows_of(self, training: bool) -> Iterator[Row]:
        if path := self.train_path if training else self.path:
            return self.rows(Path(path))
        return _hub_rows(self.hub, self.hub.train if training else self.hub.test)


def digest(problems: Sequence[Problem]) -> str:
    """Equal for the same problems in the same order, whatever file they came from and however hard it calls them."""
    hashed = sha256()
    for problem in problems:
        hashed.update(json.dumps([problem.id, problem.question, *problem.answers]).encode())
    return hashed.hexdigest()[:16]


def _joined(rows: Iterable[Row], answers: Iterable[Row], column: str | None) -> Iterator[Row]:
    """Gives each row the fields of the answer with its id."""
    by_id: dict[str, Row] = {}
    for answer in limited(answers):
        if by_id.setdefault(key := require(answer, "id", column).value, answer) is not answer:
            raise InputError(f"{answer.where}: the id {key!r:.60} is used twice. Give each problem one answer.")
    for row in rows:
        if (key := require(row, "id", column).value) not in by_id:
            raise InputError(f"{row.where}: the file of answers has none with the id {key!r:.60}. Add it.")
        yield row._replace(fields=row.fields | by_id[key].fields, original=row.original | by_id[key].original)


def _hub_rows(hub: HubData, split: str | None) -> Iterator[Row]:
    try:
        import datasets
    except ImportError:
        raise InputError("Data sets from the hub need the hub extra: pip install 'branchwise[hub]'.") from None
    try:
        rows = datasets.load_dataset(hub.id, hub.subset, split=split)
    except Exception as error:  # the hub client and the data set builders share no narrower class
        raise InputError(
            f"Cannot load the data set {hub.id}: {first_line(error)} "
            "Check the name and the network, or download it and set data.path=FILE."
        ) from error
    return (make_row(f"{hub.id} ({split}), row {number}", row) for number, row in enumerate(rows, 1))
