"""Compare a round's history with the rows in the database. This module performs no I/O."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from .history import Call, DeliveryLog, History, Violation


def audit_round(history: History, row_counts: Mapping[int, int]) -> Iterator[Violation]:
    """Yield the violations of a round. `row_counts` maps a call's id to its rows in `entries`."""
    calls = history.calls
    for call_id in row_counts.keys() - calls.keys():
        yield Violation("duplicate write", f"call {call_id} of an earlier round has new rows")
    for call in calls.values():
        yield from _audit_rows(call, row_counts.get(call.id, 0))
    committed_calls = get_committed_calls(history, row_counts)
    for log in history.delivery_logs:
        yield from _audit_deliveries(log, calls)
        received_ids = {delivery.call_id for delivery in log.deliveries}
        missed_calls = [call for call in committed_calls if call.id not in received_ids]
        if log.is_durable:
            yield from (
                Violation("lost message", f"{log.name} did not receive {call}")
                for call in missed_calls
                if call.is_publisher
            )
        else:
            yield from _audit_gaps(log, calls, missed_calls)


def get_committed_calls(history: History, row_counts: Mapping[int, int]) -> list[Call]:
    """Return the calls that are known to have committed: they succeeded, or they have rows."""
    calls = history.calls.values()
    return [call for call in calls if call.outcome == "succeeded" or call.id in row_counts]


def _audit_rows(call: Call, row_count: int) -> Iterator[Violation]:
    detail = f"{call} has {row_count} rows, and writes {call.row_count}"
    if row_count > call.row_count:
        yield Violation("duplicate write", detail)
    elif row_count and call.outcome == "not applied":
        yield Violation("failed but committed", detail)
    elif row_count < call.row_count and call.outcome == "succeeded":
        yield Violation("lost write", detail)
    elif 0 < row_count < call.row_count:
        yield Violation("partial write", detail)


def _audit_deliveries(log: DeliveryLog, calls: Mapping[int, Call]) -> Iterator[Violation]:
    """Check that each delivery was committed, and that it arrived once and in commit order."""
    delivery_counts: Counter[int] = Counter()
    latest_start, previous_message_id = 0.0, 0
    for delivery in log.deliveries:
        if delivery.call_id is None and log.is_durable:
            # After a failover, a durable message can be delivered again with a new id.
            delivery_counts.clear()
            latest_start, previous_message_id = 0.0, 0
        if delivery.call_id is None or (call := calls.get(delivery.call_id)) is None:
            continue
        delivery_counts[call.id] += 1
        if call.outcome == "not applied":
            yield Violation("failed but committed", f"{log.name} received {call}")
        if log.allows_duplicates:
            continue
        if delivery_counts[call.id] > 1:
            yield Violation("duplicate delivery", f"{log.name} received {call} again")
        elif (
            _get_latest_commit_time(call) < latest_start
            or delivery.message_id < previous_message_id
        ):
            yield Violation("out of order", f"{log.name} received {call} after a later call")
        latest_start = max(latest_start, call.started_at)
        previous_message_id = delivery.message_id


def _audit_gaps(
    log: DeliveryLog, calls: Mapping[int, Call], missed_calls: list[Call]
) -> Iterator[Violation]:
    """Check that a Gap follows each missed notification, and precedes all later notifications."""
    gaps: list[tuple[float, float]] = []  # Arrival time, and the latest start received before it.
    latest_start = 0.0
    for delivery in log.deliveries:
        if delivery.call_id is None:
            gaps.append((delivery.received_at, latest_start))
        elif (call := calls.get(delivery.call_id)) and call.outcome == "succeeded":
            latest_start = max(latest_start, call.started_at)
    for call in missed_calls:
        if call.channel in log.channels and not any(
            received_at > call.started_at and preceding_start < _get_latest_commit_time(call)
            for received_at, preceding_start in gaps
        ):
            yield Violation("unreported notification loss", f"{log.name} missed {call}")


def _get_latest_commit_time(call: Call) -> float:
    """Return an upper bound. A call that did not succeed can commit after it has ended."""
    return call.ended_at if call.outcome == "succeeded" else math.inf
