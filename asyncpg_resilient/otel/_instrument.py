"""Attach the metrics and the tracing to a client."""

import weakref
from functools import partial

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider, get_tracer

from .._client.base import ResilientClient
from ..replicas import ReplicaPool
from ._calls import record_call_wait
from ._executor import CallFactory, TracingExecutor
from ._metrics import LIBRARY_NAME, get_duration_histogram, get_pool_attributes, register_client

_call_factories: weakref.WeakKeyDictionary[ResilientClient | ReplicaPool, CallFactory] = (
    weakref.WeakKeyDictionary()
)


def instrument(
    db: ResilientClient | ReplicaPool,
    *,
    meter_provider: MeterProvider | None = None,
    tracer_provider: TracerProvider | None = None,
) -> None:
    """Report the metrics of `db` from now on, and a span for each of its calls.

    The client may be open or closed. A second call replaces the first. The telemetry does not keep
    the client alive, and never contains parameter values, literals or error messages.

    Args:
        db: The client. A `ReplicaPool` reports only the spans and the durations of its calls.
        meter_provider: Receives the metrics. None is the global provider, which may be set later.
        tracer_provider: Receives the spans. None is the global provider, which may be set later.

    Raises:
        TypeError: `db` is not a client of this library.
    """
    if not isinstance(db, ResilientClient | ReplicaPool):
        raise TypeError(
            "db must be a ReplicaPool, ResilientConnection or ResilientPool, "
            f"not {type(db).__name__}"
        )
    tracer = get_tracer(LIBRARY_NAME, tracer_provider=tracer_provider)
    histogram = get_duration_histogram(meter_provider)
    if isinstance(db, ResilientClient):
        register_client(db, meter_provider)
    if db in _call_factories:
        _call_factories[db].set_destination(tracer, histogram)
    else:
        attributes = get_pool_attributes(db._options.name)
        calls = _call_factories[db] = CallFactory(tracer, histogram, attributes)
        db._options.meters.append(record_call_wait)
        db._wrap_executor(partial(TracingExecutor, calls))
