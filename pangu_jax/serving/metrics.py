"""What `/metrics` shows."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from pangu_jax.serving.worker import Worker

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class Metrics:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "pangu_requests",
            "Completion requests by status; 499: the client left",
            ["status"],
            registry=registry,
        )
        self.prompt_tokens = Counter("pangu_prompt_tokens", "Tokens of accepted prompts", registry=registry)
        self.generated_tokens = Counter("pangu_generated_tokens", "Tokens generated", registry=registry)
        self.first_token = Histogram(
            "pangu_first_token_seconds",
            "From a request to its first token",
            buckets=SECONDS,
            registry=registry,
        )
        self.duration = Histogram(
            "pangu_request_seconds", "From a request to its last token", buckets=SECONDS, registry=registry
        )
        Gauge("pangu_running_streams", "Answers being decoded", registry=registry).set_function(
            lambda: sum(len(worker.engine.scheduler.running) for worker in workers)
        )
        Gauge("pangu_waiting_streams", "Answers in the queue", registry=registry).set_function(
            lambda: sum(worker.engine.load - len(worker.engine.scheduler.running) for worker in workers)
        )
