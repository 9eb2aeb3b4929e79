"""The span and the duration of one call."""

import contextlib
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from time import monotonic

import asyncpg
from opentelemetry import context
from opentelemetry.metrics import Histogram
from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context

from .._common.errors import ConnectionLostError, DatabaseUnavailableError, OutcomeUnknownError
from .._config.options import Connection, Measure
from .._driver.adapter import get_endpoint
from ._metrics import LIBRARY_NAME

type Attributes = dict[str, str | int]

_CURRENT_CALL: ContextVar[TracedCall | None] = ContextVar("traced_call", default=None)


class TracedCall:
    """One call, from its start to `finish`.

    Args:
        tracer: Starts the span.
        histogram: Receives the duration, unless it is None.
        name: The name of the span.
        attributes: The attributes of both the span and the duration. Their cardinality is low.
        span_attributes: The attributes of the span only.

    Attributes:
        span_context: The OpenTelemetry context in which the span is current.
    """

    def __init__(
        self,
        tracer: Tracer,
        histogram: Histogram | None,
        name: str,
        attributes: Attributes,
        span_attributes: Attributes,
    ) -> None:
        self._span = tracer.start_span(
            name, kind=SpanKind.CLIENT, attributes=attributes | span_attributes
        )
        self.span_context = set_span_in_context(self._span)
        self._histogram = histogram
        self._attributes = attributes
        self._endpoint_attributes: Attributes = {}
        self._wait_time = 0.0
        self._attempt_count = 0
        self._started_at = monotonic()

    async def run[T](self, operation: Callable[[], Awaitable[T]], *, is_last: bool = True) -> T:
        """Await `operation()` with the span as the current one, and return its result.

        The call finishes with an error of `operation`, or if `is_last` also with its success.
        """
        call_token, context_token = _CURRENT_CALL.set(self), context.attach(self.span_context)
        try:
            result = await operation()
        except BaseException as error:
            self.finish(error)
            raise
        finally:
            with contextlib.suppress(ValueError):  # the garbage collector closed the coroutine
                _CURRENT_CALL.reset(call_token)
                context.detach(context_token)
        if is_last:
            self.finish(None)
        return result

    def record_attempt(self, conn: Connection) -> None:
        """Count an attempt on `conn`, and record its server."""
        self._attempt_count += 1
        host, port, database = get_endpoint(conn)
        self._endpoint_attributes = {"server.address": host, "db.namespace": database}
        if port is not None:
            self._endpoint_attributes["server.port"] = port

    def record_wait(self, duration: float) -> None:
        """Add a wait for a session."""
        self._wait_time += duration

    def finish(self, error: BaseException | None) -> None:
        """Record the duration, and end the span. `error` is what the call raised."""
        duration, span = monotonic() - self._started_at, self._span
        attributes = self._endpoint_attributes | {f"{LIBRARY_NAME}.outcome": get_outcome(error)}
        if isinstance(error, Exception):
            attributes |= get_error_attributes(error)
            span.set_status(StatusCode.ERROR)  # without the message, which can quote values
        if span.is_recording():
            span.set_attributes(attributes)
            span.set_attribute(f"{LIBRARY_NAME}.wait_time", self._wait_time)
            span.set_attribute(f"{LIBRARY_NAME}.retry_count", max(self._attempt_count - 1, 0))
        if self._histogram is not None:
            # The context links an exemplar to the span.
            self._histogram.record(duration, self._attributes | attributes, self.span_context)
        span.end()


def record_call_wait(measure: Measure, value: float) -> None:
    """Pass a wait to the current call. The client measures it in the caller's task."""
    if measure in ("wait_time", "failed_wait_time") and (call := _CURRENT_CALL.get()):
        call.record_wait(value)


def get_outcome(error: BaseException | None) -> str:
    """Return the outcome of a call that raised `error`, or with None of one that returned."""
    match error:
        case None:
            return "success"
        case OutcomeUnknownError():
            return "unknown"
        case DatabaseUnavailableError() | ConnectionLostError():
            return "not_applied"
        case Exception():
            return "error"
        case _:
            return "cancelled"


def get_error_attributes(error: Exception) -> Attributes:
    """Return `error.type`: the SQLSTATE of a server's error, or else the name of the class."""
    # An error that the client created has the SQLSTATE of its class, and no severity.
    if isinstance(error, asyncpg.PostgresError) and error.severity and error.sqlstate:
        return {"error.type": error.sqlstate, "db.response.status_code": error.sqlstate}
    error_class = type(error)
    name = f"{error_class.__module__}.{error_class.__qualname__}"
    return {"error.type": name.removeprefix("builtins.")}
