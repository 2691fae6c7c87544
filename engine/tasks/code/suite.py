"""A program's tests. They travel as JSON: the hidden ones in `Problem.answer`, and the others in `Problem.public`."""

import json
from dataclasses import asdict, dataclass

from branchwise.engine.errors import InputError


@dataclass(frozen=True)
class Suite:
    tests: list[str]  # Python statements, each of which raises if it fails
    setup: str = ""  # runs after the program, and before the tests
    preamble: str = ""  # comes before the program, such as a signature that it completes

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> "Suite":
        """Also takes a JSON list of tests."""
        try:
            fields = json.loads(text)
            suite = cls(fields) if isinstance(fields, list) else cls(**fields)
        except (ValueError, TypeError):
            suite = cls([])
        if not suite.tests:
            raise InputError(f'Tests must be a JSON list such as ["assert f(1) == 2"], not {text!r:.60}.')
        return suite
