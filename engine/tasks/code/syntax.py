"""What a piece of Python defines, imports and needs, found without running it."""

import ast
import symtable
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

_parsing = threading.Lock()  # neither the filters of warnings nor, in Python 3.11, `ast.parse` is thread-safe


class Names(NamedTuple):
    """The global names of a module."""

    defined: frozenset[str]
    imported: frozenset[str]
    needed: frozenset[str]  # used but not bound, built-in ones too


def parse(source: str) -> ast.Module:
    """Raises `SyntaxError`, also where the source is too deeply nested."""
    with _parser():
        return ast.parse(source)


def names_in(source: str) -> Names:
    """Raises as `parse` does."""
    with _parser():
        module = symtable.symtable(source, "<source>", "exec")
    scopes, symbols = [module], list[symtable.Symbol]()
    for scope in scopes:
        scopes += scope.get_children()
        symbols += [symbol for symbol in scope.get_symbols() if scope is module or symbol.is_global()]
    roles = symtable.Symbol.is_assigned, symtable.Symbol.is_imported, symtable.Symbol.is_referenced
    defined, imported, used = (frozenset(symbol.get_name() for symbol in filter(role, symbols)) for role in roles)
    return Names(defined, imported, used - defined - imported)


def imports_in(tree: ast.AST) -> Iterator[tuple[ast.Import | ast.ImportFrom, bool]]:
    """Yields each import statement, and whether it is in a `try`, which may do without it."""
    waiting = [(tree, False)]
    for node, optional in waiting:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node, optional
        optional |= isinstance(node, ast.Try)
        waiting += [(child, optional) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]


@contextmanager
def _parser() -> Iterator[None]:
    with _parsing, warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
        try:
            yield
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError(str(error) or "too deeply nested") from None
