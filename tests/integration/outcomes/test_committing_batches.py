"""A batch of procedure calls can commit before it fails, so it is never repeated."""

import asyncpg
import pytest
from support import create_single_session_client

CALL = "CALL add_note($1, $2)"


async def test_executemany_of_committing_procedure_with_invalid_last_row_runs_once(
    client_class, postgres
):
    postgres.sql("""CREATE TABLE notes (id int); CREATE PROCEDURE add_note(id int, body text)
        LANGUAGE plpgsql AS $$ BEGIN INSERT INTO notes VALUES (id); COMMIT; END $$""")
    # The first rows are sent before the last one is encoded.
    rows = [(index, "x" * 40_000) for index in range(1, 21)]
    async with create_single_session_client(client_class, postgres.dsn) as db:
        await db.executemany(CALL, [(0, "")])
        with pytest.raises(asyncpg.PostgresError):  # newer servers refuse the second COMMIT
            await db.executemany(CALL, [*rows, ("not a number", "")])
    assert postgres.sql("SELECT count(*) FROM notes WHERE id = 1") == "1"
