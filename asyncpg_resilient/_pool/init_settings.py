"""Find the settings that a pooler and `init` have made, so that the reset can restore them."""

import re
from collections.abc import Iterable

import asyncpg

from .._config.options import Hook
from .._session.session import Session

_WORD_PATTERN = re.compile(r"[\w$]+(?:\.[\w$]+)*")
_FUNCTION_SOURCES_SQL = """SELECT concat(prosrc, pg_get_function_sqlbody(oid)) FROM pg_proc
    WHERE proname = ANY ($1::text[]::name[]) AND oid >= 16384"""
_HAS_RELATION_SQL = """SELECT EXISTS (SELECT FROM pg_class
    WHERE relname = ANY ($1::text[]::name[]) AND oid >= 16384)"""
_SETTINGS_SQL = """
    SELECT name, current_setting(name) FROM pg_show_all_settings()
    WHERE source = 'session' AND setting <> reset_val AND NOT starts_with(name, 'transaction_')
    UNION SELECT name, current_setting(name, true) FROM unnest($1::text[]) AS name"""
# In the order in which they are restored: last, because they can revoke the right to set others.
_ROLE_SETTINGS = ("session_authorization", "role")

# A set_config call whose name is not one literal or parameter, or a SET that is built as a string.
_COMPUTED_NAME_PATTERN = re.compile(
    r"""\bset_config\s*+\(\s*+(?!(?:'[^']*'|\$[0-9]+)\s*+(?:::\s*+\w+\s*+)?,)[^;\0]{0,60}
    | '\s*+SET\s++(?:SESSION\s++)?(?!LOCAL\b)[\w."]*+(?:%|'\s*+\|\|)[^;\0]{0,60}""",
    re.IGNORECASE | re.VERBOSE,
)
_STRING_EXPRESSION_PATTERN = re.compile(
    r"\|\||\b(?:format|concat|concat_ws|replace)\s*\(", re.IGNORECASE
)
# asyncpg itself disables and restores `jit` when it introspects a type.
_SETTING_COMMAND_PATTERN = re.compile(
    r"""\bset_config\s*\((?!'jit')|(?:^|[;\0])\s*SET\s""", re.IGNORECASE
)


async def fetch_session_settings(session: Session, names: Iterable[str] = ()) -> dict[str, str]:
    """Return the settings that SET has changed in the session, and those among `names`."""
    rows = await session.driver.fetch(_SETTINGS_SQL, [*names, *_ROLE_SETTINGS])
    values = {name: value for name, value in rows if value is not None}
    role_settings = {name: values.pop(name) for name in _ROLE_SETTINGS}
    return values | role_settings


async def record_pooler_settings(session: Session) -> None:
    """Record in `session.settings` what the pooler has set on the backend.

    PgBouncer applies the client's startup parameters and its own `connect_query` with SET.
    """
    settings = await fetch_session_settings(session)
    del settings["session_authorization"]  # A change cannot be distinguished from the login role.
    if settings["role"] == "none":
        del settings["role"]
    session.settings |= settings


async def run_init(session: Session, init: Hook, is_session_reset: bool) -> None:
    """Run `init`, and record its settings in `session.settings` if they are needed.

    Args:
        session: A new session.
        init: The user's function.
        is_session_reset: True if the library's reset will run on the session.

    Raises:
        asyncpg.InterfaceError: `init` made a setting that would not hold for each call.
    """
    if session.has_shared_backend:
        await _run_on_shared_backend(session, init)
    elif is_session_reset:
        settings, unknown_name = await _run_and_find_settings(session, init)
        if unknown_name is not None:
            raise _create_unknown_name_error(unknown_name)
        merged = session.settings | settings
        session.settings = dict(sorted(merged.items(), key=lambda item: _get_rank(item[0])))
    else:
        await init(session.conn)
    if session.driver.is_in_transaction():
        raise asyncpg.InterfaceError("init left a transaction open")


async def run_setup_on_shared_backend(session: Session, setup: Hook, conn: object) -> None:
    """Run `setup`. Raise `asyncpg.InterfaceError` if it sent a SET or a set_config call."""
    text = await _run_and_record_requests(session, setup, conn)
    if _SETTING_COMMAND_PATTERN.search(text):
        raise _create_shared_backend_error("setup", "a setting")


async def _run_on_shared_backend(session: Session, init: Hook) -> None:
    """The transaction holds the backend, and its rollback hides the settings from other clients."""
    transaction = session.conn.transaction()
    await transaction.start()
    # On an error the caller aborts the session, and the pooler then discards the backend.
    settings, unknown_name = await _run_and_find_settings(session, init)
    if settings or unknown_name:
        await transaction.rollback()
        raise _create_shared_backend_error("init", ", ".join(settings) or "a setting")
    await transaction.commit()


async def _run_and_find_settings(session: Session, init: Hook) -> tuple[dict[str, str], str | None]:
    """Return the settings that `init` changed, and any SQL that may have set an unknown name."""
    previous_settings = await fetch_session_settings(session)
    text = new_text = await _run_and_record_requests(session, init, session.conn)
    # The server lists no custom settings (app.tenant). The candidates are the dotted words in the
    # requests, and in each function that they can reach.
    words: set[str] = set()
    while new_words := set(_WORD_PATTERN.findall(new_text.replace('"', ""))) - words:
        words |= new_words
        rows = await session.driver.fetch(_FUNCTION_SOURCES_SQL, _get_object_names(new_words))
        new_text = ";".join(row[0] for row in rows)
        text += f";{new_text}"
    # A custom setting that `init` only reads, such as one from ALTER ROLE, is no change.
    may_set = re.search(r"\bset(?:_config)?\b", text, re.IGNORECASE)
    custom_names = [word for word in words if may_set and "." in word]
    settings = await fetch_session_settings(session, custom_names)
    changed = {
        name: value for name, value in settings.items() if value != previous_settings.get(name)
    }
    if "session_authorization" in changed:  # Setting it resets the role.
        changed["role"] = settings["role"]
    if (match := _COMPUTED_NAME_PATTERN.search(text)) is None:
        return changed, None
    # A variable or a column can hold a name that is not among the candidates only if the name
    # is read from a table or is assembled from parts.
    ((has_relation,),) = await session.driver.fetch(_HAS_RELATION_SQL, _get_object_names(words))
    is_unknown = has_relation or _STRING_EXPRESSION_PATTERN.search(text)
    return changed, " ".join(match[0].split()) if is_unknown else None


async def _run_and_record_requests(session: Session, hook: Hook, conn: object) -> str:
    """Call `hook` with `conn`, and return the bodies of the messages that it sent."""
    messages: list[bytes] = []
    session.transport.recorded_messages = messages
    try:
        await hook(conn)  # type: ignore[arg-type]
    finally:
        session.transport.recorded_messages = None
    return b"\0".join(message[5:] for message in messages).decode(errors="replace")


def _get_object_names(words: Iterable[str]) -> list[str]:
    names = [word.rpartition(".")[2] for word in words]
    return names + [name.lower() for name in names]


def _get_rank(name: str) -> int:
    return _ROLE_SETTINGS.index(name) if name in _ROLE_SETTINGS else -1


def _create_unknown_name_error(sql: str) -> asyncpg.InterfaceError:
    return asyncpg.InterfaceError(
        f"init computes the name of a setting, in `{sql}`. PostgreSQL does not list custom "
        "settings, so the pool could not restore it after a reset. Pass the name as a literal or "
        "a parameter, or make the setting in setup."
    )


def _create_shared_backend_error(hook_name: str, names: str) -> asyncpg.InterfaceError:
    return asyncpg.InterfaceError(
        f"{hook_name} changes {names}, which cannot hold behind a pooler in transaction mode: "
        "each transaction can run on another backend. Use ALTER ROLE ... SET, SET LOCAL inside "
        "transaction(), or a pooler in session mode."
    )
