"""OpenTelemetry metrics and spans for a client. It needs the `otel` extra."""

from ._instrument import instrument

__all__ = ["instrument"]
