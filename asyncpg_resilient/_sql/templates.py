"""Rendering of template strings (`t"..."`) as SQL text and query parameters.

The static text of a template is validated and compiled once for each *shape*: the strings and
format specifiers of the template and of the templates nested in it, in source order. A call
then only collects the values, and quotes those with the specifier `i` or `l`.
"""

import datetime
import itertools
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from string.templatelib import Template
from typing import Any, NamedTuple, cast
from uuid import UUID

from .lexer import MAX_CACHED_LENGTH, iter_tokens
from .quoting import (
    MAX_NAME_BYTES,
    quote_identifier,
    quote_literal,
    validate_text,
)

MAX_CACHED_SHAPES = 1024

_PARAMETER, _IDENTIFIER, _LITERAL, _NESTED = "", "i", "l", "q"
# Characters that cannot merge with an interpolation into another token. Any other neighbor is
# separated by a space: `{x}0` must not become `$10`, nor `-{x:l}` a comment.
_SAFE_BEFORE = {_PARAMETER: " \n(,[=", _IDENTIFIER: " \n(,[=.", _LITERAL: " \n(,[", _NESTED: " \n("}
_SAFE_AFTER = {
    _PARAMETER: " \n),];:",
    _IDENTIFIER: " \n),];:.",
    _LITERAL: " \n),]:",
    _NESTED: " \n)",
}
# SQL text cannot contain NUL, so it can mark the position of an interpolation.
_MARKER = "\0"

type _Shape = tuple[str | tuple[str, ...], ...]


class _CompiledTemplate(NamedTuple):
    """The validated static text of one shape, with `$n` in place of each parameter."""

    segments: tuple[str, ...]  # the text before, between and after the identifiers and literals
    specifiers: tuple[str, ...]  # one for each collected value
    parameter_count: int


_compiled_templates: dict[_Shape, _CompiledTemplate] = {}


def render_template(
    template: Template, args: Sequence[object] = ()
) -> tuple[str, tuple[object, ...]]:
    """Return the SQL text of `template` and the values of its parameters.

    Args:
        template: The query. An interpolation without a specifier is a parameter, `i` is an
            identifier, `l` a literal, and `q` a nested `Template`.
        args: The positional arguments that the caller passed after the query. Must be empty.

    Raises:
        TypeError: `args` is not empty, or a value has the wrong type for its specifier.
        ValueError: An interpolation has a conversion or an unknown specifier, or is inside
            quotes or a comment; or PostgreSQL cannot represent an identifier or a literal.
    """
    if args:
        raise TypeError(
            f"a template query takes no positional arguments ({len(args)} given): "
            "interpolate each value in the template"
        )
    shape, values = _split_template(template)
    segments, specifiers, parameter_count = _compiled_templates.get(shape) or _compile_shape(shape)
    if parameter_count == len(values):
        return segments[0], tuple(values)
    sql, parameters, segment_index = [segments[0]], [], 0
    for specifier, value in zip(specifiers, values):  # noqa: B905 (`strict=` costs 0.2 µs)
        if specifier == _PARAMETER:
            parameters.append(value)
            continue
        segment_index += 1
        segment = segments[segment_index]
        if specifier == _IDENTIFIER:
            text = _format_identifier(value)
        else:
            text = _format_literal(value)
            if text[0] == "-" and segment.lstrip().startswith("::"):
                text = f"({text})"  # `::` has a higher precedence than the sign
        sql += text, segment
    return "".join(sql), tuple(parameters)


def render_template_without_parameters(template: Template) -> str:
    """Return the SQL text of `template`, for a method whose `$n` values are supplied separately.

    Raises:
        TypeError: An interpolation has no specifier. See also `render_template`.
    """
    sql, parameters = render_template(template)
    if parameters:
        raise TypeError(
            f"this method cannot bind a template's parameters ({len(parameters)} found): write "
            "$1, $2, ... for the values of each row, and interpolate only with :i, :l or :q"
        )
    return sql


def _split_template(template: Template) -> tuple[_Shape, list[Any]]:
    """Return the shape of `template`, and the values of all interpolations except `q`."""
    shape: list[str | tuple[str, ...]] = [template.strings]
    values = []
    # A stack, not recursion: a loop that appends conditions nests one level for each.
    stack = [iter(template.interpolations)]
    while stack:
        for interpolation in stack[-1]:
            if interpolation.conversion:
                raise ValueError(
                    f"{{{interpolation.expression}!{interpolation.conversion}}}: "
                    "conversions are not supported in a template query"
                )
            shape.append(specifier := interpolation.format_spec)
            value = interpolation.value
            if type(value) is Template:
                if specifier != _NESTED:
                    raise TypeError(f"{{{interpolation.expression}}} is a Template: add :q")
                shape.append(value.strings)
                stack.append(iter(value.interpolations))
                break
            if specifier == _NESTED:
                raise TypeError(
                    f'{{{interpolation.expression}:q}} requires a Template (t"..."), '
                    f"not {type(value).__name__}"
                )
            values.append(value)
        else:
            stack.pop()
    return tuple(shape), values


def _compile_shape(shape: _Shape) -> _CompiledTemplate:
    """Validate and join the static text of `shape`, and cache the result."""
    pieces: list[str] = []
    specifiers: list[str] = []
    parameter_count, placeholder = 0, None
    for before, text, after in _iter_static_text(shape):
        placeholder = placeholder or _find_placeholder(text)
        if before is not None and text and text[0] not in _SAFE_AFTER[before]:
            text = " " + text
        if text:
            pieces.append(text)
        if after is not None and pieces and pieces[-1][-1] not in _SAFE_BEFORE[after]:
            pieces.append(" ")
        if after == _PARAMETER:
            parameter_count += 1
            pieces.append(f"${parameter_count}")
        elif after in (_IDENTIFIER, _LITERAL):
            pieces.append(_MARKER)
        if after is not None and after != _NESTED:
            specifiers.append(after)
    if placeholder and parameter_count:
        raise ValueError(f"a template query cannot have both {placeholder} and {{...}} parameters")
    sql = "".join(pieces)
    compiled = _CompiledTemplate(tuple(sql.split(_MARKER)), tuple(specifiers), parameter_count)
    if len(sql) <= MAX_CACHED_LENGTH:
        if len(_compiled_templates) >= MAX_CACHED_SHAPES:
            _compiled_templates.clear()
        _compiled_templates[shape] = compiled
    return compiled


def _iter_static_text(shape: _Shape) -> Iterator[tuple[str | None, str, str | None]]:
    """Yield each static string in SQL order, between the specifiers that precede and follow it.

    The specifier is None at the start and the end of the string's own template.
    """
    items = iter(shape)
    stack = [list(reversed(next(items)))]
    before = None
    while stack:
        text = stack[-1].pop()
        validate_text("text of a template query", text)
        after: str | None
        if stack[-1]:
            after = cast("str", next(items))
            if after not in _SAFE_BEFORE:
                raise ValueError(
                    f"unknown format specifier {after!r} in a template query: use none for a "
                    "parameter, 'i' for an identifier, 'l' for a literal or 'q' for a Template"
                )
            if after == _NESTED:
                stack.append(list(reversed(next(items))))
        else:
            stack.pop()
            after = None
            if stack and not _ends_between_tokens(text):
                text += "\n"  # ends a `--` comment, which must not extend to the outer template
        if stack and not _ends_between_tokens(text):
            raise ValueError(
                f"the template query has an open quote or comment in {text[-60:]!r}, where an "
                "interpolation or the end of a nested template follows. Do not put quotes around "
                "an interpolation, and write a string that ends in a backslash as E'...\\\\'"
            )
        yield before, text, after
        before = _NESTED if after is None else None if after == _NESTED else after


def _iter_clear_tokens(text: str) -> Iterator[tuple[str, str]]:
    """Yield the tokens of `text`, up to the first that is unterminated or ambiguous."""
    return itertools.takewhile(lambda token: token[0] != "ambiguous", iter_tokens(text))


def _ends_between_tokens(text: str) -> bool:
    """Return True if `text` ends outside all quotes and comments, whatever the server settings."""
    return ("symbol", _MARKER) in _iter_clear_tokens(f"{text} {_MARKER}")


def _find_placeholder(text: str) -> str | None:
    """Return the first `$n` in `text`, if any."""
    values = (token for kind, token in _iter_clear_tokens(text) if kind == "literal")
    return next((token for token in values if token.startswith("$")), None)


def _format_identifier(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"an identifier (:i) must be a str, not {type(name).__name__}")
    name = str.__str__(name)
    if not name:
        raise ValueError("an identifier (:i) cannot be empty")
    validate_text("identifier (:i)", name, MAX_NAME_BYTES)
    return quote_identifier(name)


def _format_literal(value: object) -> str:
    """Return `value` as an SQL constant.

    Text and numbers are formatted by the built-in type's methods, because a subclass (an enum,
    `markupsafe.Markup`, a NumPy scalar) may override them.
    """
    match value:
        case str():
            text = str.__str__(value)
            validate_text("literal (:l)", text)
            return quote_literal(text)
        case None:
            return "NULL"
        case bool():
            return "true" if value else "false"
        case int():
            return int.__repr__(value)
        case float():
            text = float.__repr__(value)
            return text if math.isfinite(value) else f"'{text}'::float8"
        case Decimal():
            text = Decimal.__str__(value)
            return text if value.is_finite() else f"'{text}'::numeric"
        case list() | tuple():
            return f"(ARRAY[{', '.join(map(_format_literal, value))}])" if value else "'{}'"
        case bytes() | bytearray() | memoryview():
            text, type_name = "\\x" + value.hex(), "bytea"
        case datetime.datetime():
            text = value.isoformat()
            type_name = "timestamp" if value.utcoffset() is None else "timestamptz"
        case datetime.date():
            text, type_name = value.isoformat(), "date"
        case datetime.time():
            text, type_name = value.isoformat(), "time" if value.utcoffset() is None else "timetz"
        case datetime.timedelta():
            # Each field has a sign, so that IntervalStyle cannot change the meaning.
            text = f"{value.days:+} days {value.seconds:+}.{value.microseconds:06} seconds"
            type_name = "interval"
        case UUID():
            text, type_name = str(value), "uuid"
        case _:
            raise TypeError(
                f"a literal (:l) cannot have the type {type(value).__name__}: pass the value as a "
                "parameter, or as a str in PostgreSQL's input format"
            )
    return f"{quote_literal(text)}::{type_name}"
