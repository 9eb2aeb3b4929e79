"""A cache of prices that a trigger invalidates, and that is bypassed while it may be stale."""

import argparse
import asyncio
import signal
from contextlib import ExitStack, suppress

from asyncpg_resilient import DatabaseUnavailableError, ResilientConnection
from asyncpg_resilient.testing import Postgres

SCHEMA = """
CREATE TABLE IF NOT EXISTS prices (item varchar(100) PRIMARY KEY, cents int NOT NULL);
INSERT INTO prices VALUES ('tea', 300) ON CONFLICT DO NOTHING;

-- Misses are not cached, so an INSERT makes nothing stale. TRUNCATE has no OLD, and sends ''.
CREATE OR REPLACE FUNCTION price_changed() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('prices', OLD.item);
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER changed AFTER UPDATE OR DELETE ON prices
    FOR EACH ROW EXECUTE FUNCTION price_changed();
CREATE OR REPLACE TRIGGER emptied AFTER TRUNCATE ON prices EXECUTE FUNCTION price_changed()
"""


class PriceCache:
    """Caches rows of `prices` on demand. Call `start` before `get_price`."""

    def __init__(self, db):
        self.db = db
        self.cents_by_item = {}
        self.invalidation_count = 0

    async def start(self):
        self.subscription = await self.db.listen(
            "prices",
            lambda change: self.invalidate(change.payload),
            on_gap=lambda gap: self.invalidate(),
        )

    def invalidate(self, item=""):
        """Remove `item` from the cache, or all items if it is empty."""
        self.invalidation_count += 1
        if item:
            self.cents_by_item.pop(item, None)
        else:
            self.cents_by_item.clear()

    async def get_price(self, item):
        """Return the price of `item`, and its source: "cache" or "database"."""
        if self.subscription.is_current and item in self.cents_by_item:
            return self.cents_by_item[item], "cache"
        initial_count = self.invalidation_count
        cents = await self.db.fetchval("SELECT cents FROM prices WHERE item = $1", item)
        # After an invalidation during the query, its result may already be stale.
        if cents is not None and initial_count == self.invalidation_count:
            self.cents_by_item[item] = cents
        return cents, "database"


async def main(dsn):
    """Look up one price ten times a second, and print the result when it changes."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    async with ResilientConnection(dsn, wait_timeout=1) as db:
        await db.execute(SCHEMA, idempotent=True)
        cache = PriceCache(db)
        await cache.start()
        previous_line = None
        while True:
            try:
                cents, source = await cache.get_price("tea")
                line = f"tea: {cents}, from the {source}"
            except DatabaseUnavailableError:
                line = "tea: unknown, the database is unavailable"
            if line != previous_line:
                print(previous_line := line, flush=True)
            await asyncio.sleep(0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dsn", nargs="?", help="default: a temporary server")
    dsn = parser.parse_args().dsn
    with ExitStack() as stack, suppress(asyncio.CancelledError, KeyboardInterrupt):
        if dsn is None:
            postgres = stack.enter_context(Postgres())
            dsn = postgres.dsn
            psql = postgres.bin_dir / "psql"
            print(f"Try: {psql} {dsn} -c 'UPDATE prices SET cents = cents + 10'")
        asyncio.run(main(dsn))
