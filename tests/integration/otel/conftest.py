"""An OpenTelemetry SDK that keeps its data in memory."""

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from asyncpg_resilient.otel import instrument

METRIC_PREFIXES = ("db.client", "db.client.connection", "asyncpg_resilient")


class Sdk:
    """A meter provider and a tracer provider, with in-memory destinations."""

    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.exporter = InMemorySpanExporter()
        self.tracer_provider = TracerProvider(shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.tracer_provider.get_tracer("test")

    def instrument(self, db):
        instrument(db, meter_provider=self.provider, tracer_provider=self.tracer_provider)
        return db

    def get_spans(self, name=None):
        return [span for span in self.exporter.get_finished_spans() if name in (None, span.name)]

    def get_span(self, name):
        (span,) = self.get_spans(name)
        return span

    def get_metrics(self):
        data = self.reader.get_metrics_data()
        return {m.name: m for m in data.resource_metrics[0].scope_metrics[0].metrics}

    def get_points(self, name, *labels):
        """Return the data points of metric `name` whose attribute values include `labels`."""
        metrics = self.get_metrics()
        names = (f"{prefix}.{name}" for prefix in METRIC_PREFIXES)
        metric = next((metrics[name] for name in names if name in metrics), None)
        points = metric.data.data_points if metric else ()
        return [point for point in points if set(labels) <= set(point.attributes.values())]

    def get_point(self, name, *labels):
        (point,) = self.get_points(name, *labels)
        return point

    def get_value(self, name, *labels):
        return self.get_point(name, *labels).value


@pytest.fixture
def sdk(caplog):
    sdk = Sdk()
    yield sdk
    sdk.provider.shutdown()
    # The SDK reports a failing callback or conflicting instruments only in its log.
    assert not [r for r in caplog.get_records("call") if r.name.startswith("opentelemetry")]
