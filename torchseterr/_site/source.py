"""What a source file says of one of its lines: the function that it is in, and its comments."""

import ast
import io
import linecache
import re
import tokenize
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from .._event import cell_name

_PROJECT_FILES = (".git", "pyproject.toml", "setup.py")
_COMMENT = re.compile(r"#\s*torchseterr\s*:\s*ignore\s*(?:\[([^\]]*)\])?", re.IGNORECASE)


@lru_cache(256)
def project_path(filename: str) -> str:
    """A name that tells the file from others of its name, and is the same in every checkout."""
    if cell_name(filename) or filename.startswith("<"):
        return "<cell>" if cell_name(filename) else filename
    path = Path(filename).absolute()
    for folder in path.parents:
        if folder.name in ("site-packages", "dist-packages") or any(
            (folder / n).exists() for n in _PROJECT_FILES
        ):
            return path.relative_to(folder).as_posix()
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()


def function_at(filename: str, lineno: int) -> str:
    """The qualified name of the function around a line, such as `Block.forward`."""
    definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    names = [node.name for node in _around(filename, lineno) if isinstance(node, definitions)]
    for node in _around(filename, lineno)[-1:]:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda):
            names += [each.id for each in node.targets[:1] if isinstance(each, ast.Name)]
    return ".".join(names) or "<module>"


def ignored_at(filename: str, lineno: int) -> list[str]:
    """What `# torchseterr: ignore[...]` names on the line's statement. With no list it is "all"."""
    comments = _comments("".join(linecache.getlines(filename)))
    if not comments:
        return []
    first = last = lineno
    for node in _around(filename, lineno)[-1:]:
        if not hasattr(node, "body"):  # a simple statement, which may take several lines
            first, last = node.lineno, node.end_lineno or lineno
    return [name for line in range(first, last + 1) for name in comments.get(line, ())]


def _around(filename: str, lineno: int) -> list[ast.stmt]:
    """The statements that hold a line, outermost first."""
    statements = _statements("".join(linecache.getlines(filename)))
    return [node for node in statements if node.lineno <= lineno <= (node.end_lineno or 0)]


@lru_cache(32)
def _statements(source: str) -> list[ast.stmt]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except (SyntaxError, ValueError):  # it has been edited since, or is a cell with magics
        return []


@lru_cache(32)
def _comments(source: str) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    if _COMMENT.search(source):
        with suppress(tokenize.TokenError, SyntaxError):
            for token in tokenize.generate_tokens(io.StringIO(source).readline):
                if token.type == tokenize.COMMENT and (match := _COMMENT.search(token.string)):
                    found[token.start[0]] = re.findall(r"[^\s,+]+", (match[1] or "all").lower())
    return found
