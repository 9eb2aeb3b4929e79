"""Show one connection recovering from terminated backends, a stopped server and a black hole.

    python examples/demo.py        starts a temporary PostgreSQL and injects three faults
    python examples/demo.py DSN    runs against your server until Ctrl-C, and injects no fault

The DSN may also come from the environment variable DSN. The demo creates nothing in the database.
"""

import argparse
import asyncio
import itertools
import logging
import os
import secrets
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import asyncpg

from asyncpg_resilient import (
    ConnectionEvent,
    Gap,
    Notification,
    ResilientConnection,
    ResilientError,
)
from asyncpg_resilient.testing import FaultProxy, Postgres

CHANNEL = f"demo_{secrets.token_hex(4)}"  # Each demo on a server has its own channel.
COLORS = {"fault": "1;31", "lost": "33", "retrying": "33", "reconnected": "1;32", "gap": "1;35"}
USE_COLOR = sys.stdout.isatty() and "NO_COLOR" not in os.environ

type FaultInjector = Callable[[Timeline], Awaitable[None]]


def format_duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


class Timeline:
    """Prints each event, and counts the events for the summary."""

    def __init__(self) -> None:
        self._started_at = time.monotonic()
        self._query_durations: list[float] = []
        self._sent_numbers: list[int] = []
        self._received_numbers: list[int] = []
        self._notification_received = asyncio.Event()
        self._fault_count = self._error_count = self._gap_count = 0
        self._reported_loss_count = self._unreported_loss_count = 0
        self._has_gap_since_notification = False
        self._last_fault_at: float | None = None
        self._disconnected_at: dict[str, float] = {}  # by the purpose of the connection
        self._last_retry_printed_at = 0.0

    def print_line(self, event_name: str, text: str) -> None:
        label = f"{event_name:<11}"
        if USE_COLOR:
            label = f"\033[{COLORS.get(event_name, '2')}m{label}\033[0m"
        print(f"{time.monotonic() - self._started_at:6.2f} s  {label}  {text}", flush=True)

    def record_fault(self, description: str) -> None:
        self._fault_count += 1
        self._last_fault_at = time.monotonic()
        print()
        self.print_line("fault", description)

    def record_query(self, server_time: object, duration: float) -> None:
        self._query_durations.append(duration)
        self.print_line("query", f"server time {server_time} ({format_duration(duration)})")

    def record_sent_notification(self, number: int) -> None:
        self._sent_numbers.append(number)

    def record_error(self, error: ResilientError) -> None:
        self._error_count += 1
        self.print_line("error", f"{type(error).__name__}: {error}")

    def on_event(self, event: ConnectionEvent) -> None:
        now, connection_name = time.monotonic(), f"{event.purpose} connection"
        if event.kind == "lost":
            self._disconnected_at[event.purpose] = now
            if self._last_fault_at is not None:
                connection_name += f", detected in {format_duration(now - self._last_fault_at)}"
            self.print_line("lost", f"{connection_name}: {event.error}")
        elif event.kind == "retrying" and now - self._last_retry_printed_at >= 1:
            self._last_retry_printed_at = now  # An outage has dozens of attempts.
            reason, delay = type(event.error).__name__, format_duration(event.delay)
            self.print_line("retrying", f"attempt {event.attempt}: {reason}; next in {delay}")
        elif event.kind == "connected" and event.purpose in self._disconnected_at:
            downtime = format_duration(now - self._disconnected_at.pop(event.purpose))
            text = f"{connection_name} after {downtime}, on attempt {event.attempt}"
            self.print_line("reconnected", text)
        elif event.kind == "connected":
            self.print_line("connected", f"{connection_name} to {event.address}")

    def on_notification(self, notification: Notification) -> None:
        number, previous = int(notification.payload), max(self._received_numbers, default=0)
        for missed_number in (sent for sent in self._sent_numbers if previous < sent < number):
            if self._has_gap_since_notification:
                self._reported_loss_count += 1
                self.print_line("missed", f"notification {missed_number}, reported by the gap")
            else:
                self._unreported_loss_count += 1
                self.print_line("missed", f"notification {missed_number}, WITHOUT A GAP")
        self.print_line("received", f"notification {number}")
        self._received_numbers.append(number)
        self._has_gap_since_notification = False
        self._notification_received.set()

    def on_gap(self, gap: Gap) -> None:
        self._gap_count += 1
        self._has_gap_since_notification = True
        duration = format_duration((gap.until - gap.since).total_seconds())
        self.print_line("gap", f"notifications of the last {duration} may be missing: reload")

    async def wait_for_recovery(self) -> None:
        """Wait for two notifications, and then until halfway to the next query."""
        for _ in range(2):
            self._notification_received.clear()
            await self._notification_received.wait()
        await asyncio.sleep(0.5)

    def count_out_of_order(self) -> int:
        return sum(b <= a for a, b in itertools.pairwise(self._received_numbers))

    def has_delivery_violation(self) -> bool:
        """Return True if a notification was out of order, or was lost without a gap."""
        return bool(self._unreported_loss_count or self.count_out_of_order())

    def format_summary(self) -> str:
        rows = {
            "faults injected": self._fault_count,
            "queries completed": len(self._query_durations),
            "longest query duration": format_duration(max(self._query_durations, default=0)),
            "calls that raised": self._error_count,
            "notifications sent": len(self._sent_numbers),
            "  received": len(self._received_numbers),
            "  missed, with a gap": self._reported_loss_count,
            "  missed, without a gap": self._unreported_loss_count,
            "  out of order": self.count_out_of_order(),
            "gaps": self._gap_count,
        }
        title = f"Summary after {format_duration(time.monotonic() - self._started_at)}"
        return "\n".join([title, *(f"  {name:<28}{value:>8}" for name, value in rows.items())])


async def run_workload(db: ResilientConnection, timeline: Timeline) -> None:
    """Run a query and send a notification every second, with no retry code."""
    for number in itertools.count(1):
        started_at = time.monotonic()
        try:
            server_time = await db.fetchval("SELECT localtime(0)")
            timeline.record_query(server_time, time.monotonic() - started_at)
            await db.notify(CHANNEL, str(number))
            timeline.record_sent_notification(number)
        except ResilientError as error:  # Its class states whether the call was applied.
            timeline.record_error(error)
        await asyncio.sleep(1)


async def inject_faults(postgres: Postgres, proxy: FaultProxy, timeline: Timeline) -> None:
    await timeline.wait_for_recovery()
    timeline.record_fault("an administrator terminates every backend")
    await asyncio.to_thread(postgres.terminate_backends)

    await timeline.wait_for_recovery()
    timeline.record_fault("the server stops for four seconds")
    await asyncio.to_thread(postgres.stop)
    await asyncio.sleep(4)
    timeline.print_line("restart", "the server starts again")
    await asyncio.to_thread(postgres.start)

    await timeline.wait_for_recovery()
    timeline.record_fault("the network drops all data of both connections, and sends no reset")
    proxy.black_hole()

    await timeline.wait_for_recovery()


async def run_client(dsn: str, timeline: Timeline, fault_injector: FaultInjector | None) -> None:
    async with ResilientConnection(dsn, on_event=timeline.on_event) as db:
        await db.listen(CHANNEL, timeline.on_notification, on_gap=timeline.on_gap)
        if fault_injector is None:
            await run_workload(db, timeline)
        else:
            async with asyncio.TaskGroup() as tasks:
                workload = tasks.create_task(run_workload(db, timeline))
                await fault_injector(timeline)
                workload.cancel()


def run_demo(dsn: str, fault_injector: FaultInjector | None = None) -> int:
    """Run until `fault_injector` returns or until Ctrl-C, and return the exit status."""
    timeline = Timeline()
    try:
        asyncio.run(run_client(dsn, timeline, fault_injector))
    except KeyboardInterrupt:
        print()
    except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    print(f"\n{timeline.format_summary()}")
    return 1 if timeline.has_delivery_violation() else 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dsn", metavar="DSN", nargs="?", default=os.environ.get("DSN"))
    dsn = parser.parse_args().dsn
    # The library's log would repeat the timeline.
    logging.getLogger("asyncpg_resilient").addHandler(logging.NullHandler())
    print("One ResilientConnection runs a query and sends itself a notification every second.")
    if dsn:
        print("Restart the server or disconnect the network. Ctrl-C ends the demo.\n")
        return run_demo(dsn)
    print("Starting a temporary PostgreSQL, to inject three faults.\n", flush=True)
    with Postgres() as postgres, FaultProxy(postgres.dsn) as proxy:
        return run_demo(proxy.dsn, partial(inject_faults, postgres, proxy))


if __name__ == "__main__":
    sys.exit(main())
