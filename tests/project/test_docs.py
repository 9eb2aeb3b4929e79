"""The manual's Python blocks run, and its relative links resolve.

The blocks of a page run in order in one namespace, in a separate process. They may use
top-level await, `dsn` (also in DATABASE_URL), and `db`, an open connection to an empty database.
"""

import ast
import asyncio
import inspect
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from asyncpg_resilient import ResilientConnection

ROOT = Path(__file__).parents[2]
MANUAL_PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
ALL_PAGES = sorted({*MANUAL_PAGES, *ROOT.glob("*.md"), *ROOT.glob("[!.]*/README.md")})


def parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def get_python_blocks(page):
    """Return the Python blocks, padded so that a traceback has the line numbers of `page`."""
    return [
        "\n" * (token.map[0] + 1) + token.content
        for token in parse_markdown(page)
        if token.type == "fence" and token.info.strip() in ("python", "py")
    ]


def run_blocks(page, dsn):
    db = ResilientConnection(dsn)
    namespace = {"__name__": "__main__", "dsn": dsn, "db": db}

    async def evaluate_in_loop(code):
        result = eval(code, namespace)
        if code.co_flags & inspect.CO_COROUTINE:
            await result

    with asyncio.Runner() as runner:
        runner.run(db.open())
        try:
            for block in get_python_blocks(page):
                code = compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                nodes = ast.walk(compile(block, page, "exec", ast.PyCF_ONLY_AST))
                if any(
                    isinstance(n, ast.Call) and ast.unparse(n.func) == "asyncio.run" for n in nodes
                ):
                    exec(code, namespace)
                else:
                    runner.run(evaluate_in_loop(code))
        finally:
            runner.run(db.close())


def run_page(page, dsn, working_directory):
    return subprocess.run(
        [sys.executable, "-W", "error", __file__, page],
        env={**os.environ, "DATABASE_URL": dsn},
        cwd=working_directory,
        capture_output=True,
        text=True,
        timeout=100,
    )


def get_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    tokens, anchors = parse_markdown(page), set()
    for opening, heading in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            candidates = (f"{slug}-{n}" if n else slug for n in itertools.count())
            anchors.add(next(anchor for anchor in candidates if anchor not in anchors))
    return anchors


def find_broken_links(page):
    for token in parse_markdown(page):
        for child in token.children or ():
            link = child.attrs.get("href") or child.attrs.get("src")
            if link and not (url := urlsplit(link)).scheme:
                target = page.parent / unquote(url.path) if url.path else page
                if not target.exists() or (
                    url.fragment
                    and target.suffix == ".md"
                    and unquote(url.fragment) not in get_anchors(target)
                ):
                    yield link


def get_page_id(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(
    "page", [page for page in MANUAL_PAGES if get_python_blocks(page)], ids=get_page_id
)
def test_python_blocks_run_without_error(page, postgres, tmp_path):
    result = run_page(page, postgres.dsn, tmp_path)
    assert result.returncode == 0, result.stderr
    assert not re.search("was never retrieved|was never awaited|was destroyed", result.stderr)


@pytest.mark.parametrize("page", ALL_PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    assert list(find_broken_links(page)) == []


def test_run_page_with_failing_block_reports_line_number(postgres, tmp_path):
    blocks = [
        "import asyncio\none = await db.fetchval('SELECT 1')",
        "two = asyncio.run(asyncio.sleep(0, one + 1))",
        "await db.fetchval(f'SELECT {two} / 0')",
    ]
    (page := tmp_path / "page.md").write_text("".join(f"```python\n{b}\n```\n" for b in blocks))
    result = run_page(page, postgres.dsn, tmp_path)
    assert result.returncode == 1
    assert 'page.md", line 9' in result.stderr
    assert "DivisionByZeroError" in result.stderr


def test_find_broken_links_reports_missing_file_or_heading(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# The `db.listen` call\n[a](#the-dblisten-call) [b](page.md#missing) ![c](missing.png)"
        " [d](.)"
    )
    assert list(find_broken_links(page)) == ["page.md#missing", "missing.png"]


if __name__ == "__main__":
    run_blocks(Path(sys.argv[1]), os.environ["DATABASE_URL"])
