"""The metrics of a client: its pool, its outages and its durable readers."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator

from opentelemetry.metrics import (
    CallbackOptions,
    Histogram,
    MeterProvider,
    Observation,
    get_meter,
    get_meter_provider,
)

from .._client.base import ResilientClient
from .._common.gauges import get_gauge_readings
from .._common.values import ConnectionState
from .._config.options import Measure

LIBRARY_NAME = "asyncpg_resilient"
_POOL = "db.client.connection"

# The SDK's default buckets suit milliseconds, and these metrics are in seconds.
_SESSION_BUCKETS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10, 30)
_OPERATION_BUCKETS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10)  # from the conventions
_OUTAGE_BUCKETS = (0.01, 0.05, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 300, 1800)

# The last component of a histogram's or a counter's name is the core's name for the measure.
_HISTOGRAMS = {
    f"{_POOL}.create_time": ("Time to open a query session", _SESSION_BUCKETS),
    f"{_POOL}.wait_time": ("Time to acquire a session", _SESSION_BUCKETS),
    f"{_POOL}.use_time": ("Time for which a session was held", _SESSION_BUCKETS),
    f"{LIBRARY_NAME}.downtime": ("Time from a disconnect to its reconnect", _OUTAGE_BUCKETS),
}
_COUNTERS = {
    f"{_POOL}.timeouts": ("{timeout}", "Waits for a session that timed out"),
    f"{LIBRARY_NAME}.reconnects": ("{reconnect}", "Outages that have ended"),
    f"{LIBRARY_NAME}.gaps": ("{gap}", "Gaps reported to subscribers"),
    f"{LIBRARY_NAME}.retries": ("{retry}", "Retries of statements and transactions"),
    f"{LIBRARY_NAME}.unknown_outcomes": ("{call}", "Calls that raised OutcomeUnknownError"),
    f"{LIBRARY_NAME}.rejected": ("{call}", "Calls that raised TooManyRequestsError"),
}
_UP_DOWN_COUNTERS = {
    f"{_POOL}.count": ("{connection}", "Query sessions, by state"),
    f"{_POOL}.limit": ("{connection}", "Maximum number of query sessions"),
    f"{_POOL}.max": ("{connection}", f"The older name of {_POOL}.limit"),
    f"{_POOL}.idle.max": ("{connection}", "Maximum number of idle query sessions"),
    f"{_POOL}.idle.min": ("{connection}", "Query sessions that are kept open while idle"),
    f"{_POOL}.pending_requests": ("{request}", "Calls that wait for a session"),
    f"{LIBRARY_NAME}.clients": ("{client}", "Clients, by state"),
}
_GAUGES = {
    f"{LIBRARY_NAME}.longest_wait": ("s", "Longest current wait for a session"),
    f"{LIBRARY_NAME}.longest_hold": ("s", "Longest time for which a session has now been held"),
    f"{LIBRARY_NAME}.durable.lag.messages": ("{message}", "Messages that a reader has not handled"),
    f"{LIBRARY_NAME}.durable.lag.age": ("s", "Age of the oldest message that is not handled"),
}

type _Attributes = dict[str, str]

_lock = threading.Lock()  # The SDK collects on its own thread.
_recorders: weakref.WeakKeyDictionary[ResilientClient, _Recorder] = weakref.WeakKeyDictionary()


def register_client(db: ResilientClient, provider: MeterProvider | None) -> None:
    """Report the metrics of `db` to `provider` (None is the global one), and to no earlier one."""
    recorder = _Recorder(_get_instruments(provider), get_pool_attributes(db.name))
    with _lock:
        if db in _recorders:
            db._options.meters.remove(_recorders[db])
        db._options.meters.append(recorder)
        _recorders[db] = recorder


def get_duration_histogram(provider: MeterProvider | None) -> Histogram:
    """Return the histogram of `provider` for the durations of calls."""
    return _get_instruments(provider).duration_histogram


def get_pool_attributes(name: str | None) -> _Attributes:
    """Return the attributes that identify the client `name` in each metric and span."""
    return {f"{_POOL}.pool.name": name or LIBRARY_NAME}


class _Instruments:
    """The instruments of one provider.

    All its clients share them, because the SDK ignores a second callback for the same metric.

    Attributes:
        record_functions: The `record` or `add` method of the instrument for each measure.
        duration_histogram: The instrument for the durations of calls.
    """

    def __init__(self, provider: MeterProvider | None) -> None:
        self._provider = provider
        self.record_functions: dict[str, Callable[[float, _Attributes], None]] = {}
        meter = get_meter(LIBRARY_NAME, meter_provider=provider)
        self.duration_histogram = meter.create_histogram(
            "db.client.operation.duration",
            "s",
            "Duration of a call, with its wait for a session and its retries",
            explicit_bucket_boundaries_advisory=_OPERATION_BUCKETS,
        )
        for name, (description, buckets) in _HISTOGRAMS.items():
            histogram = meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=buckets
            )
            self.record_functions[_get_measure(name)] = histogram.record
        for name, (unit, description) in _COUNTERS.items():
            counter = meter.create_counter(name, unit, description)
            self.record_functions[_get_measure(name)] = counter.add
        for name, (unit, description) in _UP_DOWN_COUNTERS.items():
            callback = functools.partial(self._observe_metric, name, operator.add)
            meter.create_observable_up_down_counter(name, [callback], unit, description)
        for name, (unit, description) in _GAUGES.items():
            callback = functools.partial(self._observe_metric, name, max)
            meter.create_observable_gauge(name, [callback], unit, description)

    @property
    def provider(self) -> MeterProvider:
        """The provider. The global one may be set after these instruments were created."""
        return self._provider or get_meter_provider()

    def _observe_metric(
        self, metric: str, combine: Callable[[float, float], float], _: CallbackOptions
    ) -> list[Observation]:
        """Return the values of `metric`. `combine` merges those of clients with the same name."""
        with _lock:
            clients = list(_recorders.items())
        values: dict[frozenset[tuple[str, str]], float] = {}
        for db, recorder in clients:
            if recorder.instruments.provider is self.provider:
                for name, attributes, value in _read_current_values(db):
                    if name == metric:
                        key = frozenset((recorder.attributes | attributes).items())
                        values[key] = combine(values.get(key, 0), value)
        return [Observation(value, dict(key)) for key, value in values.items()]


_get_instruments = functools.cache(_Instruments)


class _Recorder:
    """Receives the measurements of one client. It holds no reference to the client."""

    def __init__(self, instruments: _Instruments, attributes: _Attributes) -> None:
        self.instruments = instruments
        self.attributes = attributes
        for name in _COUNTERS:
            # A counter that first appears at 1 shows no increase, and triggers no alert.
            instruments.record_functions[_get_measure(name)](0, attributes)

    def __call__(self, measure: Measure, value: float) -> None:
        record_functions = self.instruments.record_functions
        if measure in record_functions:
            record_functions[measure](value, self.attributes)
        if measure == "downtime":
            record_functions["reconnects"](1, self.attributes)


def _get_measure(metric: str) -> str:
    return metric.rpartition(".")[2]


def _read_current_values(db: ResilientClient) -> Iterator[tuple[str, _Attributes, float]]:
    """Yield the name, attributes and value of each observable metric. Any thread may call it."""
    stats, options = db.stats(), db._options
    is_closed = stats.state is ConnectionState.closed
    yield f"{_POOL}.count", {f"{_POOL}.state": "idle"}, stats.idle
    yield f"{_POOL}.count", {f"{_POOL}.state": "used"}, stats.size - stats.idle
    yield f"{_POOL}.pending_requests", {}, stats.waiting
    yield f"{_POOL}.idle.min", {}, 0 if is_closed else options.min_size
    for name in ("limit", "max", "idle.max"):
        yield f"{_POOL}.{name}", {}, 0 if is_closed else options.max_size
    for state in ConnectionState:
        attributes = {f"{LIBRARY_NAME}.state": state.value}
        yield f"{LIBRARY_NAME}.clients", attributes, int(state is stats.state)
    yield f"{LIBRARY_NAME}.longest_wait", {}, stats.longest_wait
    yield f"{LIBRARY_NAME}.longest_hold", {}, stats.longest_hold
    for reading in get_gauge_readings(db):
        yield f"{LIBRARY_NAME}.{reading.metric}", reading.attributes, reading.value
