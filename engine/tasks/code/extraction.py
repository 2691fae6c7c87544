"""Finds the program in a reply, by what each of its blocks defines and needs."""

import ast
import builtins
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from branchwise.engine.tasks.code.syntax import Names, names_in, parse
from branchwise.engine.tasks.fences import Block, fenced_blocks
from branchwise.engine.tasks.thought import without_thought

_PYTHON = ("", "python", "python3", "py", "py3")
_OPENING_TAG = re.compile(r"^<(\w+)>", re.MULTILINE)
_MAY_START_CODE = re.compile(r"(?:def|async|class|import|from|for|while|if|try|with) |try:|@\w|[\w.,* ]++[=(]")
_BUILT_IN = frozenset(dir(builtins)) | {"__file__"}
_MAX_CHARACTERS = 2**18  # of a block that is parsed: the parser takes a hundred times its input in memory
_MAX_PARSES = 256  # of a reply's blocks, or in the search for code among its prose


class _Piece(NamedTuple):
    text: str
    tree: ast.Module
    names: Names


def find_program(response: str, called: Collection[str] = (), script: bool = False) -> str | None:
    """Returns the last block that defines a name in `called`, with the blocks that it needs.

    If no block does, or the tests are not at hand, any function with parameters and any class will do. For a `script`,
    it is the last block that reads and prints.
    """
    reply = without_thought(response)
    fenced = [Block("python", reply)] if _parsed([reply]) else _fenced(reply)
    texts = [block.text for block in fenced] or [_untagged(reply)]
    choose = _script if script else partial(_definitions, called=called)
    chosen = choose(_parsed(texts))
    marked = [block.text for block in fenced if block.language]  # as Python, so that a syntax error is the program's
    if not chosen and len(_parsed(marked)) == len(marked):
        chosen = choose(_parsed(_code_among_prose(_untagged(reply))))
    # With nothing defined, it is a function's body or a script, if it is a program at all.
    program = "\n".join(block.text.strip("\r\n") for block in chosen) or texts[0]
    return program.strip("\r\n").rstrip() or None


def _fenced(reply: str) -> list[Block]:
    before, _, after = reply.partition("\n```")
    if "```" not in before + after and re.match(r"\n*(?:[ \t]|return\b)", before):
        return [Block("", before)]  # a function's body, which closes a fence that the prompt opened
    return [block for block in fenced_blocks(reply) if block.language in _PYTHON]


def _definitions(blocks: list[_Piece], called: Collection[str]) -> list[_Piece]:
    offered = {name for block in blocks for name in _offered(block.tree)}
    functions = {name for block in blocks for name in block.names.defined if name in called}
    # A test that calls `sum` or `list` does not ask for a variable of that name.
    wanted = {name for name in functions if name in offered or name not in _BUILT_IN} or offered
    return _with_support(blocks, {at for name in wanted for at in _binding(blocks, name)[-1:]}, wanted)


def _script(blocks: list[_Piece]) -> list[_Piece]:
    """Returns all the blocks if the script is spread over them."""
    whole = [at for at, block in enumerate(blocks) if _reads_and_prints(block.tree)]
    return _with_support(blocks, {whole[-1]}, set()) if whole else blocks


def _with_support(blocks: list[_Piece], main: set[int], wanted: set[str]) -> list[_Piece]:
    """Adds the blocks that bind what is needed, and earlier ones that only prepare, as by filling a table."""
    kept = sorted(main)
    for at in kept:
        for name in blocks[at].names.needed:
            places = _binding(blocks, name) or [n for n, block in enumerate(blocks) if name in block.names.imported]
            nearest = [n for n in places if n < at][-1:] or ([] if name in _BUILT_IN else places[:1])
            kept += [n for n in nearest if n not in kept]
    known = set(_BUILT_IN - {"print", "input"})
    for at, block in enumerate(blocks[: max(main, default=0)]):
        defined, imported, needed = block.names
        if at not in kept and not defined and needed <= known and not wanted & (imported | needed):
            kept.append(at)
        if at in kept:
            known |= defined | imported
    return [blocks[at] for at in sorted(kept)]


def _binding(blocks: list[_Piece], name: str) -> list[int]:
    return [at for at, block in enumerate(blocks) if name in block.names.defined]


def _offered(tree: ast.Module) -> Iterator[str]:
    """Yields the definitions that could be a solution. A demonstration or a test takes no parameters."""
    for node in tree.body:
        match node:
            case ast.ClassDef(name=name) if not name.startswith("Test"):
                yield name
            case ast.FunctionDef() | ast.AsyncFunctionDef() if ast.unparse(node.args):
                yield node.name
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda()):
                yield name


def _reads_and_prints(tree: ast.Module) -> bool:
    words = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree)}
    acts = any(isinstance(node, ast.Expr | ast.If | ast.For | ast.While | ast.With | ast.Try) for node in tree.body)
    return acts and bool(words & {"input", "stdin", "open"}) and bool(words & {"print", "stdout"})


def _parsed(texts: Iterable[str]) -> list[_Piece]:
    """Leaves out the texts that are not Python."""
    blocks = []
    for text in [textwrap.dedent(text) for text in texts if len(text) <= _MAX_CHARACTERS][-_MAX_PARSES:]:
        with suppress(SyntaxError):
            blocks.append(_Piece(text, parse(text), names_in(text)))
    return blocks


def _untagged(reply: str) -> str:
    """Returns what tags such as <answer> enclose."""
    tag = _OPENING_TAG.search(reply)
    return reply[tag.end() : end] if tag and (end := reply.rfind(f"</{tag[1]}>")) > tag.start() else reply


def _code_among_prose(reply: str) -> Iterator[str]:
    """Yields the runs of whole statements. Each ends before the unindented line at which the parser gives up."""
    lines = reply[-_MAX_CHARACTERS:].replace("\r\n", "\n").split("\n")
    start, end, parses = 0, len(lines), 0
    while start < len(lines) and parses < _MAX_PARSES:
        if end <= start or not _MAY_START_CODE.match(lines[start]):
            start, end = start + 1, len(lines)
            continue
        parses += 1
        try:
            statements = parse("\n".join(lines[start:end])).body
        except SyntaxError as error:
            end = min(start + (error.lineno or 1), end) - 1
            while end > start and not lines[end][:1].strip():
                end -= 1
            continue
        # A closing word such as "Done" is an expression too.
        last = max((each.end_lineno or 0 for each in statements if _acts(each)), default=0)
        yield "\n".join(lines[start : start + last])
        start, end = end, len(lines)


def _acts(statement: ast.stmt) -> bool:
    is_bare = isinstance(statement, ast.Expr | ast.AnnAssign)
    return not is_bare or isinstance(getattr(statement, "value", None), ast.Call)
