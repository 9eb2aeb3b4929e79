"""Decide whether a migration may have made a prepared statement stale. All functions are pure."""

from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime, time

import asyncpg

FIRST_USER_OID = 16384

# What the server raises at Bind when the types that it inferred at Parse no longer fit.
_STALE_STATEMENT_ERRORS = (
    asyncpg.AmbiguousFunctionError,
    asyncpg.CannotCoerceError,
    asyncpg.DatatypeMismatchError,
    asyncpg.InternalServerError,
    asyncpg.InvalidBinaryRepresentationError,
    asyncpg.InvalidCachedStatementError,
    asyncpg.InvalidSQLStatementNameError,
    asyncpg.InvalidTextRepresentationError,
    asyncpg.UndefinedFunctionError,
    asyncpg.UndefinedObjectError,
)

type ValueCheck = Callable[[object], bool]


def _is_parsed_value(value: object) -> bool:
    return not isinstance(value, str | list | tuple)


# For each type whose encoder can round without an error, and for its array: the OIDs, and a check
# that is true for the values that it stores exactly.
_EXACT_VALUE_CHECKS: dict[int, ValueCheck] = {
    **dict.fromkeys((20, 21, 23, 1005, 1007, 1016), lambda value: isinstance(value, int)),
    **dict.fromkeys((700, 1021), lambda _: False),  # real
    **dict.fromkeys((701, 1022), lambda value: isinstance(value, float)),
    **dict.fromkeys((1082, 1182), lambda value: type(value) is date),
    **dict.fromkeys((1083, 1183), lambda value: isinstance(value, time) and not value.tzinfo),
    **dict.fromkeys((1184, 1185), lambda value: isinstance(value, datetime) and bool(value.tzinfo)),
    # char(n) drops trailing spaces.
    **dict.fromkeys((1042, 1014), lambda value: isinstance(value, str) and value[-1:] != " "),
    # jsonb, uuid, numeric, inet, cidr and macaddr normalize a string, which text would not.
    **dict.fromkeys(
        (3802, 3807, 2950, 2951, 1700, 1231, 869, 1041, 650, 651, 829, 1040), _is_parsed_value
    ),
}


def is_server_error(error: BaseException) -> bool:
    """Return True if the server sent `error`. asyncpg raises the same classes itself."""
    return getattr(error, "severity", None) is not None


def is_encoding_error(error: BaseException) -> bool:
    """Return True if asyncpg could not encode an argument."""
    return type(error) is asyncpg.DataError and error.severity is None


def may_indicate_stale_statement(error: BaseException) -> bool:
    """Return True if preparing the statement again can fix `error`."""
    return isinstance(error, _STALE_STATEMENT_ERRORS) or is_encoding_error(error)


def get_value_checks(parameter_oids: Sequence[int]) -> list[tuple[int, ValueCheck]]:
    """Return the index and the check of each parameter that can lose precision.

    A user's type may be a domain over such a type, unless its value is text.
    """
    return [
        (index, _EXACT_VALUE_CHECKS.get(oid) or (lambda value: isinstance(value, str)))
        for index, oid in enumerate(parameter_oids)
        if oid in _EXACT_VALUE_CHECKS or oid >= FIRST_USER_OID
    ]


def can_lose_information(checks: list[tuple[int, ValueCheck]]) -> bool:
    """Return False if the parameters of `checks` can change only the notation of a value."""
    return any(check is not _is_parsed_value for _, check in checks)


def are_values_exact(checks: list[tuple[int, ValueCheck]], args: Sequence[object]) -> bool:
    """Return True if a wider column type would store `args` no differently."""
    for index, check in checks:
        if index < len(args) and not check(args[index]) and not _is_exact(check, args[index]):
            return False
    return True


def are_rows_exact(checks: list[tuple[int, ValueCheck]], rows: Iterable[object]) -> bool:
    """Like `are_values_exact`, for each argument row of an `executemany`."""
    return all(isinstance(row, list | tuple) and are_values_exact(checks, row) for row in rows)


def _is_exact(check: ValueCheck, value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(check(item) or _is_exact(check, item) for item in value)
    return value is None
