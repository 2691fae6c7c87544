"""A program's tests. They travel as JSON: the hidden ones in `Problem.answer`, and the others in `Problem.public`."""

import json
from dataclasses import dataclass, field

from branchwise.engine.errors import InputError


@dataclass(frozen=True)
class Suite:
    """Holds tests in one of three forms: statements, cases, or inputs with a reference solution."""

    tests: list[str] = field(default_factory=list)  # Python statements, each of which raises if it fails
    setup: str = ""  # runs after the program, and before the tests
    preamble: str = ""  # comes before the program, such as a signature that it completes
    # Pairs of standard input and output. With a `function`, they are its arguments and its result, as JSON.
    cases: list[list[str]] = field(default_factory=list)
    function: str = ""  # its name. In a case, it may be a method of a class `Solution`
    inputs: list[str] = field(default_factory=list)  # arguments as JSON, on which `function` must match the reference's
    reference: str = ""
    tolerance: float = 0
    # If not by equality: as a "set", by "truth", or "unwrapped", where a list may stand for its one item.
    compare: str = ""

    def __len__(self) -> int:
        return len(self.tests) + len(self.cases) + bool(self.inputs)

    @property
    def is_for_script(self) -> bool:
        return bool(self.cases) and not self.function

    def dumps(self) -> str:
        """Leaves out the fields of the other forms. A data set's digest depends on the exact text."""
        always = ("tests", "setup", "preamble")
        return json.dumps({name: value for name, value in vars(self).items() if value or name in always})

    @classmethod
    def loads(cls, text: str) -> "Suite":
        """Also takes a JSON list of tests."""
        try:
            fields = json.loads(text)
            suite = cls(fields) if isinstance(fields, list) else cls(**fields)
        except (ValueError, TypeError):
            suite = cls()
        if not suite:
            raise InputError(f'Tests must be a JSON list such as ["assert f(1) == 2"], not {text!r:.60}.')
        return suite
