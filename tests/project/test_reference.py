"""docs/reference.md matches the public docstrings, and those describe each argument.

After a change of a docstring or a signature, `make reference` rewrites the page by running this
module.
"""

import dataclasses
import enum
import inspect
import re
from annotationlib import Format, get_annotations
from pathlib import Path

from test_public_api import (
    get_exports,
    get_function,
    get_public_members,
    iter_public_modules,
    iter_public_objects,
)

import asyncpg_resilient
from asyncpg_resilient.replicas import ReplicaPool

REFERENCE_PATH = Path(__file__).parents[2] / "docs" / "reference.md"
SIGNATURE_WIDTH = 96
SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n", re.MULTILINE)
TABLE_HEADERS = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}
# These lead their module, in this order. Then come functions, other classes, and exceptions.
LEADING_NAMES = [
    "ResilientConnection",
    "ResilientPool",
    "ResilientClient",
    "ReplicaPool",
    "Postgres",
    "FaultProxy",
]
# A constant has no docstring.
CONSTANT_DESCRIPTIONS = {
    "COMMIT_LOG_SCHEMA": "SQL text that creates the tables of `commit_log=True`, for a migration.",
    "SCHEMA": "SQL text that creates or migrates the schema as `install` does, for a migration.",
}
INTRODUCTION = """\
# Reference

<!-- `make reference` generates this page from the docstrings. Edit those. -->

Each public name, by module. Durations are in seconds, and points in time are `datetime`s in UTC.
In the signatures, `Connection` is `asyncpg.Connection`, `Hook` is an async function that takes one,
and `Dsn` is a `str`, a sync or async function that returns one, or None. `Isolation` is one of
asyncpg's names for an isolation level, and `Database` is a client or an asyncpg connection.
[Guarantees and errors](concepts/guarantees.md#errors) states what each error means for a write.
"""


def format_docstring(docstring):
    """Convert a Google-style docstring to Markdown, with a table for each list of names."""
    summary, *parts = SECTION_PATTERN.split(inspect.cleandoc(docstring))
    blocks = [summary.strip()]
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        if title not in TABLE_HEADERS:
            blocks.append(f"**{title}:** {' '.join(body.split())}")
            continue
        rows = [f"| {TABLE_HEADERS[title]} | |", "|---|---|"]
        for item in re.split(r"\n(?= {4}\S)", body.rstrip()):
            name, description = " ".join(item.split()).replace("|", r"\|").split(": ", 1)
            rows.append(f"| `{name}` | {description} |")
        blocks.append("\n".join(rows))
    return "\n\n".join(blocks)


def get_signature(function):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    return signature.replace(parameters=[p for n, p in signature.parameters.items() if n != "self"])


def format_signature(prefix, signature):
    width = SIGNATURE_WIDTH - len(prefix)
    text = signature.format(max_width=width, quote_annotation_strings=False)
    return prefix + text.replace(repr(asyncpg_resilient.Backoff()), "Backoff()")


def format_function(name, value):
    function = get_function(value)
    signature = get_signature(function)
    if isinstance(value, property):
        return f"{name}: {signature.return_annotation}  # read-only"
    prefix, wrapped = f"def {name}", inspect.unwrap(function)
    if inspect.iscoroutinefunction(function):
        prefix = f"async {prefix}"
    elif inspect.isasyncgenfunction(wrapped) and wrapped is not function:
        return "@asynccontextmanager\n" + format_signature(f"async {prefix}", signature)
    elif inspect.isgeneratorfunction(wrapped) and wrapped is not function:
        return "@contextmanager\n" + format_signature(prefix, signature)
    return format_signature(prefix, signature)


def has_public_constructor(cls):
    return "Args:" in cls.__doc__


def format_class(name, cls):
    bases = [
        f"{'asyncpg.' if base.__module__.partition('.')[0] == 'asyncpg' else ''}{base.__name__}"
        for base in cls.__bases__
        if base is not object and base.__name__ != "ManagedResource"
    ]
    lines = [f"class {name}({', '.join(bases)})".removesuffix("()")]
    if has_public_constructor(cls):
        signature = get_signature(cls.__init__).replace(return_annotation=inspect.Signature.empty)
        lines = [*lines * bool(bases), format_signature(name, signature)]
    elif issubclass(cls, enum.Enum):
        lines += [f"    {member.name} = {member.value!r}" for member in cls]
    elif dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        fields = get_annotations(cls, format=Format.STRING)
        lines += [f"    {field}: {annotation}" for field, annotation in fields.items()]
    return "\n".join(lines)


def format_entry(heading, declaration, docstring):
    return f"{heading}\n\n```pyi\n{declaration}\n```\n\n{format_docstring(docstring)}"


def iter_export_entries(name, value, exported_classes):
    heading = f"### {name}"
    if isinstance(value, str):
        yield f"{heading}\n\n{CONSTANT_DESCRIPTIONS[name]}"
    elif get_function(value):
        yield format_entry(heading, format_function(name, value), value.__doc__)
    elif not inspect.isclass(value):  # a pytest fixture
        yield f"{heading}\n\n{format_docstring(value.__doc__)}"
    else:
        yield format_entry(heading, format_class(name, value), value.__doc__)
        for member_name, member in get_public_members(value, exported_classes).items():
            if get_function(member) and not member_name.startswith("_"):
                declaration = format_function(member_name, member)
                yield format_entry(f"#### {name}.{member_name}", declaration, member.__doc__)


def get_sort_key(name, value):
    index = LEADING_NAMES.index(name) if name in LEADING_NAMES else len(LEADING_NAMES)
    is_class = inspect.isclass(value)
    return index, isinstance(value, str), is_class and issubclass(value, Exception), is_class, name


def format_reference():
    exported_classes = {value for value in get_exports().values() if inspect.isclass(value)}
    index_rows, entries = ["| Module | |", "|---|---|"], []
    for module in iter_public_modules():
        anchor, summary = module.__name__.replace(".", ""), module.__doc__.splitlines()[0]
        index_rows.append(f"| [{module.__name__}](#{anchor}) | {summary} |")
        entries.append(f"## {module.__name__}\n\n{format_docstring(module.__doc__)}")
        exports = [(name, getattr(module, name)) for name in module.__all__]
        for name, value in sorted(exports, key=lambda export: get_sort_key(*export)):
            entries += iter_export_entries(name, value, exported_classes)
    return INTRODUCTION + "\n" + "\n\n".join(["\n".join(index_rows), *entries]) + "\n"


def find_undocumented_parameters(function, docstring):
    return [
        name
        for name in get_signature(function).parameters
        if not re.search(rf"`{name}`|[ *]{name}: |[`(, ]{name}[,)]", docstring)
    ]


def get_inherited_docstring(qualified_name):
    """Return the text that a docstring includes by reference, in place of repeating it."""
    *_, class_name, name = qualified_name.split(".")
    if name == "ResilientPool":
        return asyncpg_resilient.ResilientConnection.__doc__
    if class_name == "ReplicaPool" and name.startswith(("fetch", "copy")):
        return ReplicaPool.__doc__ + getattr(asyncpg_resilient.ResilientClient, name).__doc__
    return ""


def test_reference_matches_docstrings():
    assert format_reference() == REFERENCE_PATH.read_text(), "run `make reference`"


def test_public_docstrings_name_each_parameter():
    missing = {}
    for name, value in iter_public_objects():
        if inspect.isclass(value):
            function = value.__init__ if has_public_constructor(value) else None
        else:
            function = None if name.endswith("__") else get_function(value)
        if function is not None:
            docstring = value.__doc__ + get_inherited_docstring(name)
            if parameters := find_undocumented_parameters(function, docstring):
                missing[name] = parameters
    assert missing == {}


def test_format_docstring_with_sections_returns_tables():
    docstring = """Add.

    Args:
        first: A long
            description: a | b.
        *rest: Others.

    Returns:
        The sum.
    """
    assert format_docstring(docstring).splitlines() == [
        *("Add.", "", "| Argument | |", "|---|---|"),
        *(r"| `first` | A long description: a \| b. |", "| `*rest` | Others. |"),
        *("", "**Returns:** The sum."),
    ]


if __name__ == "__main__":
    REFERENCE_PATH.write_text(format_reference())
