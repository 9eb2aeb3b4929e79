"""Measuring how far named readers are behind, on request and for metrics."""

import asyncio
from functools import partial

from .._client.base import ResilientClient
from .._common.gauges import GaugeReading, set_gauge_readings
from ._reader import Reader
from ._routines import fetch_rows, retry_until_success
from ._validation import validate_client
from ._values import ReaderLag

LAG_SQL = "SELECT * FROM resilient.get_lag()"
GAUGES_SQL = """SELECT message_count, oldest_published_at, pg_catalog.now(),
    pg_catalog.clock_timestamp() FROM resilient.get_lag($1, $2)"""
MIN_MONITOR_INTERVAL = 5.0
MAX_MONITOR_DUTY_CYCLE = 0.05  # Counting a large backlog takes long, and is then done less often.


async def get_lag(db: ResilientClient) -> list[ReaderLag]:
    """Return how far each named reader in the database is behind its channel.

    Args:
        db: The client.

    Returns:
        One entry for each name, active or not, ordered by channel and name.

    Raises:
        NotInstalledError: `install` has not been called for this database.
    """
    validate_client(db)
    return [ReaderLag(*row) for row in await fetch_rows(db, LAG_SQL)]


async def run_lag_monitor(reader: Reader, name: str) -> None:
    """Keep the lag gauges of one name up to date while the client has metrics, until cancelled."""
    source = object()
    description = f"measure the lag of reader {name!r}"
    try:
        while True:
            duration = 0.0
            if reader.db._options.meters:
                measure = partial(_measure_lag, reader, name)
                readings, duration = await retry_until_success(reader.context, description, measure)
                set_gauge_readings(reader.db, source, readings)
            await asyncio.sleep(max(MIN_MONITOR_INTERVAL, duration / MAX_MONITOR_DUTY_CYCLE))
    finally:
        set_gauge_readings(reader.db, source, [])


async def _measure_lag(reader: Reader, name: str) -> tuple[list[GaugeReading], float]:
    """Return the readings, and the seconds that the server took to compute them."""
    channel = reader.fetcher.channel
    attributes = {"asyncpg_resilient.channel": channel, "asyncpg_resilient.reader": name}
    rows = await reader.registry.read_executor.run(
        lambda client: fetch_rows(client, GAUGES_SQL, channel, name)
    )
    if not rows:  # The name was forgotten.
        return [], 0
    message_count, oldest_published_at, started_at, finished_at = rows[0]
    age = (finished_at - (oldest_published_at or finished_at)).total_seconds()
    readings = [
        GaugeReading("durable.lag.messages", attributes, message_count),
        GaugeReading("durable.lag.age", attributes, age),
    ]
    return readings, (finished_at - started_at).total_seconds()
