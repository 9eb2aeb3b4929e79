"""The SQL text that a template renders as, and the templates that are refused."""

from string.templatelib import Template

import pytest

from asyncpg_resilient._sql import templates
from asyncpg_resilient._sql.templates import render_template, render_template_without_parameters

VALUE = "v"


def test_render_each_specifier_returns_sql_and_parameters():
    condition = t"AND {'b':i} > {2}"
    query = t"SELECT {'x':l} FROM {'s':i}.{'T':i} WHERE a={1} {condition:q} LIMIT {3}"
    assert render_template(query) == (
        """SELECT E'x' FROM "s"."T" WHERE a=$1 AND "b" > $2 LIMIT $3""",
        (1, 2, 3),
    )


def test_render_same_strings_with_other_specifier_is_not_served_from_cache():
    queries = [t"SELECT {VALUE}", t"SELECT {VALUE:i}", t"SELECT {VALUE:l}"]
    assert [render_template(query)[0] for query in queries] == [
        "SELECT $1",
        'SELECT "v"',
        "SELECT E'v'",
    ]
    with pytest.raises(ValueError, match="conversions"):
        render_template(t"SELECT {VALUE!r}")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (t"{1}0", "$1 0"),
        (t"LIMIT{1}", "LIMIT $1"),
        (t"${1}$", "$ $1 $"),
        (t"{'a':i}{'b':i}", '"a" "b"'),
        (t"U&{'a':i}", 'U& "a"'),
        (t"1-{-1:l}", "1- -1"),
        (t"1!={-1:l}", "1!= -1"),
        (t"{1:l}e5", "1 e5"),
        (t"{'a':l}'b'", "E'a' 'b'"),
        (t"{-1:l}::text", "(-1)::text"),
        (t"1-{t'-1':q}", "1- -1"),
        (t"/{t'':q}*", "/  *"),
        (t"{t'1 -- comment':q} + {1}", "1 -- comment\n + $1"),
    ],
)
def test_render_adjacent_text_does_not_merge_with_interpolation(query, expected):
    assert render_template(query)[0] == expected


@pytest.mark.parametrize("interpolation", [t"{1}", t"{VALUE:i}", t"{VALUE:l}", t"{t'1':q}"])
@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("'", "'"),
        ("'it''s ", "'"),
        ("E'\\'", "'"),
        ("'\\' ", "'"),
        ('"', '"'),
        ("$$", "$$"),
        ("$a$ $$ ", "$a$"),
        ("-- ", "\n"),
        ("/*", "*/"),
        ("/* /* */", "*/"),
    ],
)
def test_render_interpolation_in_quotes_or_comment_raises(opening, closing, interpolation):
    with pytest.raises(ValueError, match="open quote or comment"):
        render_template(Template("SELECT " + opening) + interpolation + Template(closing))


@pytest.mark.parametrize("text", ["'--'", '"\'"', "$$'$$", "/* ' */", "-- '\n", "E'\\\\'", "a$b$"])
def test_render_interpolation_after_closed_quotes_or_comment_succeeds(text):
    assert render_template(Template(text) + t" {1}") == (f"{text} $1", (1,))


@pytest.mark.parametrize(
    ("query", "error_class", "message"),
    [
        (t"{VALUE!s}", ValueError, r"\{VALUE!s\}"),
        (t"{VALUE=}", ValueError, "conversions"),
        (t"{1.5:.2f}", ValueError, "unknown format specifier '.2f'"),
        (t"{VALUE:q}", TypeError, r"\{VALUE:q\} requires a Template"),
        (t"{t'1'}", TypeError, ":q"),
        (t"{Template("'"):q}'", ValueError, "open quote"),
        (t"{1:i}", TypeError, "must be a str, not int"),
        (t"{'':i}", ValueError, "empty"),
        (t"{'é' * 32:i}", ValueError, "64 bytes"),
        (t"{chr(0):i}", ValueError, "NUL"),
        (t"{chr(0):l}", ValueError, "NUL"),
        (t"\0 {1}", ValueError, "NUL"),
        (t"{object():l}", TypeError, "the type object"),
        (t"SELECT {1}, $1", ValueError, r"both \$1 and"),
        (t"SELECT {t'$2':q}, {1}", ValueError, r"both \$2 and"),
    ],
)
def test_render_invalid_template_raises(query, error_class, message):
    with pytest.raises(error_class, match=message):
        render_template(query)


def test_render_with_extra_arguments_raises():
    with pytest.raises(TypeError, match="no positional arguments"):
        render_template(t"SELECT $1", (1,))


def test_render_without_parameters_keeps_placeholders_and_refuses_parameters():
    sql = render_template_without_parameters(t"INSERT INTO {VALUE:i} VALUES ($1, {2:l})")
    assert sql == 'INSERT INTO "v" VALUES ($1, 2)'
    with pytest.raises(TypeError, match="cannot bind"):
        render_template_without_parameters(t"SELECT {t'{1}':q}")


def test_render_str_subclass_ignores_overridden_methods():
    class Markup(str):
        def replace(self, *args):
            return self

    text = Markup("'\"")
    assert render_template(t"{text:l} {text:i}")[0] == "E'''\"' \"'\"\"\""


def test_render_nesting_deeper_than_recursion_limit_keeps_parameter_order():
    query = t"{0}"
    for number in range(1, 3000):
        query = t"{query:q}, {number}"
    assert render_template(query)[1] == tuple(range(3000))


def test_render_many_shapes_keeps_cache_bounded():
    for number in range(templates.MAX_CACHED_SHAPES + 10):
        render_template(Template(f"SELECT {number}"))
    assert len(templates._compiled_templates) <= templates.MAX_CACHED_SHAPES
