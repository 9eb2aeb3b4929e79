"""A logical subscriber has the rows under its own transaction IDs, so it proves no rollback."""

import pytest
from commit_faults import Payment, create_payments_server, lose_commit
from support import count_rows, wait_until

from asyncpg_resilient import COMMIT_LOG_SCHEMA, OutcomeUnknownError, ResilientConnection


@pytest.fixture
def postgres():
    with create_payments_server(wal_level="logical") as server:
        yield server


@pytest.mark.parametrize(
    ("commit_log", "published", "is_subscription_dropped"),
    [
        (False, "ALL TABLES", False),
        (False, "ALL TABLES", True),
        (True, "TABLE payments", True),
        (True, "ALL TABLES", False),
    ],
)
async def test_lost_commit_at_switchover_is_not_repeated(
    postgres, proxy, commit_log, published, is_subscription_dropped
):
    postgres.sql(f"{COMMIT_LOG_SCHEMA} CREATE PUBLICATION changes FOR {published}")
    target = postgres.standby()
    target.promote()
    target.sql(
        f"CREATE SUBSCRIPTION changes CONNECTION '{postgres.dsn}' PUBLICATION changes "
        "WITH (copy_data = false)"
    )
    postgres.sql("SELECT pg_current_xact_id();\n" * 50)  # The target's IDs now lag.
    async with ResilientConnection(proxy.dsn, commit_log=commit_log) as db:
        call = await lose_commit(db, proxy, Payment(), "answered")
        await wait_until(lambda: count_rows(target, "payments") == 1)
        if is_subscription_dropped:
            target.sql("DROP SUBSCRIPTION changes")
        postgres.stop()
        proxy.retarget(target.dsn)
        proxy.heal()
        if commit_log and published == "ALL TABLES":
            assert await call == 1
        else:
            with pytest.raises(OutcomeUnknownError, match="logical subscriber"):
                await call
    assert count_rows(target, "payments") == 1
