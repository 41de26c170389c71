"""An instrumented agent that is stuck in a loop. It knows nothing of killcord: the environment says where spans go.

pip install opentelemetry-sdk opentelemetry-exporter-otlp-proto-http
killcord serve &
export OTEL_SERVICE_NAME=librarian OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=http://127.0.0.1:7410/v1/traces
python examples/opentelemetry/agent.py
killcord alerts
"""

import json

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
tracer = provider.get_tracer("librarian")


def search(title: str) -> str:
    """A framework's instrumentation makes such a span for every tool."""
    with tracer.start_as_current_span("execute_tool search") as span:
        span.set_attribute("gen_ai.operation.name", "execute_tool")
        span.set_attribute("gen_ai.tool.name", "search")
        span.set_attribute("gen_ai.tool.call.arguments", json.dumps({"title": title}))
        result = "no match"
        span.set_attribute("gen_ai.tool.call.result", result)
        return result


with tracer.start_as_current_span("invoke_agent librarian"):
    for _ in range(5):
        print(search("Middlemarch"))
provider.shutdown()
