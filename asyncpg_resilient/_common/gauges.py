"""Current values that one add-on measures for a client, and another exports as metrics."""

import threading
from collections.abc import Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary


class GaugeReading(NamedTuple):
    """The latest value of one metric, for one set of attributes."""

    metric: str
    attributes: dict[str, str]
    value: float


_lock = threading.Lock()  # A metrics SDK collects on its own thread.
_readings: WeakKeyDictionary[object, dict[Hashable, list[GaugeReading]]] = WeakKeyDictionary()


def set_gauge_readings(client: object, source: Hashable, readings: list[GaugeReading]) -> None:
    """Replace the readings that `source` reports for `client`. An empty list removes them."""
    with _lock:
        sources = _readings.setdefault(client, {})
        if readings:
            sources[source] = readings
        else:
            sources.pop(source, None)


def get_gauge_readings(client: object) -> list[GaugeReading]:
    """Return the readings of all sources for `client`."""
    with _lock:
        return [reading for readings in _readings.get(client, {}).values() for reading in readings]
