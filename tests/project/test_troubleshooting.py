"""Each message that a heading of docs/troubleshooting.md quotes occurs in the source."""

import ast
import itertools
import re
from pathlib import Path

import asyncpg.pool
from test_docs import ROOT, parse_markdown

SOURCE_PATHS = [*ROOT.glob("asyncpg_resilient/**/*.py"), Path(asyncpg.pool.__file__)]


def get_quoted_messages(page):
    return [
        child.content
        for opening, heading in itertools.pairwise(parse_markdown(page))
        if opening.type == "heading_open"
        for child in heading.children
        if child.type == "code_inline"
    ]


def iter_string_literals(source):
    """Yield each string except docstrings, with `{}` for each value of an f-string."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "{}" for p in node.values)
        elif isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


def find_missing_messages(messages, sources):
    text = "\n".join(literal for source in sources for literal in iter_string_literals(source))
    return [
        message
        for message in messages
        if not re.search(r"(?:\{\}|%\w)".join(map(re.escape, message.split("..."))), text)
    ]


def test_quoted_messages_occur_in_source():
    messages = get_quoted_messages(ROOT / "docs" / "troubleshooting.md")
    assert messages
    assert find_missing_messages(messages, (path.read_text() for path in SOURCE_PATHS)) == []


def test_find_missing_messages_ignores_docstrings_and_comments():
    source = '"""one"""\n# two\nlog("lost %s twice")\nerror = f"no {name} " "here"'
    messages = ["one", "two", "lost ... twice", "no ... here", "no ... twice"]
    assert find_missing_messages(messages, [source]) == ["one", "two", "no ... twice"]
