"""Invalid options are refused by name, and change nothing."""

import pytest

from asyncpg_resilient import ResilientPool


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_size", 2.5),
        ("min_size", 0.5),
        ("init_size", "2"),
        ("max_queries", 1.5),
        ("max_waiting", -1),
        ("max_lifetime", 0),
        ("acquire_timeout", float("nan")),
        ("pipeline", "no"),
        ("commit_log", 1),
    ],
)
def test_constructor_with_invalid_option_raises_error_naming_it(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        ResilientPool(**{name: value})


async def test_rejected_set_connect_args_changes_nothing(postgres):
    async with ResilientPool(postgres.dsn) as pool:
        with pytest.raises(TypeError, match="unknown_option"):
            pool.set_connect_args("postgresql://127.0.0.1:1/other", unknown_option=1)
        await pool.expire_connections()
        assert await pool.fetchval("SELECT current_database()") == "postgres"
