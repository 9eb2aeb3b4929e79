"""Decide whether a statement is a read: whether it can reach no side effect.

The analysis is a graph search over catalog objects. SQL text leads to
objects by name, in every schema and for every overload. Stored expression trees lead to objects
by OID. Both overestimate, so an error of the analysis can only turn a read into a write.

Trees are read as text, because `pg_get_viewdef` and `pg_get_expr` lock users' tables.
"""

import itertools
import re
from collections.abc import Iterable
from importlib.resources import files

from .._session.session import Session
from .._sql.lexer import StatementInfo, analyze_statement, fold_case, iter_tokens

MAX_QUERY_COUNT = 1000  # for one statement; a larger search ends as "not a read"
OID_BATCH_SIZE = 100  # with thousands, the plan's cost triggers seconds of JIT compilation
FIRST_USER_OID = 16384

# Planning takes five times as long as running this query. The planner cannot see the size of an
# array behind a subquery, so it changes to one generic plan after five executions.
_EXPAND_SQL = re.sub(
    r"\$1\b",
    "((SELECT $1::oid[])::oid[])",
    files(__package__).joinpath("read_analysis.sql").read_text(encoding="utf-8"),
)

# Built-in functions that are volatile only because their result varies.
_SIDE_EFFECT_FREE_FUNCTIONS = """
    pg_sleep pg_sleep_for pg_sleep_until random random_normal clock_timestamp timeofday
    gen_random_uuid uuidv4 uuidv7 system bernoulli current_query pg_is_in_recovery pg_blocking_pids
    pg_database_size pg_relation_size pg_table_size pg_indexes_size pg_total_relation_size
    pg_current_wal_lsn pg_last_wal_replay_lsn pg_last_wal_receive_lsn pg_last_xact_replay_timestamp
    array_sample array_shuffle pg_lock_status
""".split()  # noqa: SIM905
# Extensions whose non-volatile C functions only compute a value.
_SIDE_EFFECT_FREE_EXTENSIONS = """
    btree_gin btree_gist citext cube earthdistance fuzzystrmatch hstore intarray isn ltree pg_trgm
    pgcrypto postgis seg unaccent uuid-ossp vector
""".split()  # noqa: SIM905
# IN, BETWEEN, LIKE, SIMILAR TO, CASE, NULLIF and USING resolve to operators with these characters.
_IMPLICIT_OPERATOR_CHARACTERS = frozenset("=<>!~*")

# The first words of the SQL commands, other than queries and DML, that a function can run.
_UTILITY_VERBS = frozenset(
    """
    alter analyse analyze call checkpoint cluster comment copy create deallocate discard do drop
    grant import listen load lock notify prepare reassign refresh reindex repack reset revoke
    security set truncate unlisten vacuum
    """.split()  # noqa: SIM905
)
# In PL/pgSQL a statement, or the query of a loop or cursor, starts after one of these tokens.
_STATEMENT_PREFIXES = frozenset({";", "begin", "then", "else", "loop", "in", "for", "is", "query"})

_TREE_WRITE_PATTERN = re.compile(r":commandType [^1]|:rowMarks \(|\{NEXTVALUEEXPR")
_TREE_FUNCTION_PATTERN = re.compile(r":(?:funcid|opfuncid|aggfnoid|winfnoid|tsmhandler) (\d+)")
_TREE_OID_PATTERN = re.compile(r"(?<!location)(?<!stmt_len) (\d{5,10})\b")


def is_provably_read_without_catalog(info: StatementInfo) -> bool:
    """Return True for a read whose text names no object, such as `SELECT 1` or `SHOW port`."""
    names_no_object = info.names == {"select"} and not info.operator_characters
    return info.is_select_like and (names_no_object or info.verbs == ("show",))


async def is_read(session: Session, info: StatementInfo) -> bool:
    """Return True if the statement can reach no side effect, by the catalog of `session`.

    Raises:
        asyncpg.PostgresError: The catalog cannot be read.
    """
    if not info.is_select_like:
        return False
    if is_provably_read_without_catalog(info):
        return True
    texts = [info]
    oids: set[int] = set()
    visited_oids = {0}  # 0 means "none" in a catalog column
    for _ in range(MAX_QUERY_COUNT):
        batch = list(itertools.islice(oids, OID_BATCH_SIZE))
        visited_oids.update(batch)
        rows = await session.driver.fetch(
            _EXPAND_SQL,
            batch,
            list({name for text in texts for name in text.names}),
            list({name for text in texts for name in text.calls}),
            _join_operator_characters(texts),
            _SIDE_EFFECT_FREE_FUNCTIONS,
            _SIDE_EFFECT_FREE_EXTENSIONS,
        )
        texts = []
        for kind, content in rows:
            if kind == "oid":
                oids.add(int(content))
            elif kind == "tree" and not _TREE_WRITE_PATTERN.search(content):
                oids |= _find_referenced_oids(content)
            elif is_read_only_body(kind, content):
                texts.append(analyze_statement(content))
            else:
                return False
        oids -= visited_oids
        if not texts and not oids:
            return True
    return False


def is_read_only_body(language: str, body: str) -> bool:
    """Return True if a function body has no command that writes. Its callees are not examined."""
    info = analyze_statement(body)
    if not info.verbs or info.has_write_keyword:
        return False
    if language == "sql":
        query_verbs = {"select", "with", "values", "table", "show"}
        return query_verbs.issuperset(info.verbs) and "into" not in info.names
    if language != "plpgsql" or not info.names.isdisjoint({"execute", "explain"}):
        return False
    previous_token, is_in_perform = "", False
    for kind, text in iter_tokens(body):
        token = fold_case(text) if kind in ("word", "symbol") else ""
        if token in _UTILITY_VERBS and previous_token in _STATEMENT_PREFIXES:
            return False
        # INTO assigns a variable, except after PERFORM, where it creates a table.
        if token == "into" and is_in_perform:
            return False
        is_in_perform = token == "perform" or (is_in_perform and token != ";")
        previous_token = token
    return True


def _join_operator_characters(texts: Iterable[StatementInfo]) -> str:
    characters = (text.operator_characters | _IMPLICIT_OPERATOR_CHARACTERS for text in texts)
    return "".join(frozenset[str]().union(*characters))


def _find_referenced_oids(tree: str) -> set[int]:
    """Return each function of an expression tree, and each number that may be a user's object."""
    numbers = {int(text) for text in _TREE_OID_PATTERN.findall(tree)}
    function_oids = {int(text) for text in _TREE_FUNCTION_PATTERN.findall(tree)}
    return function_oids | {number for number in numbers if FIRST_USER_OID <= number < 2**32}
