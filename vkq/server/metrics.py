"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vkq.engine.scheduler import Scheduler
from vkq.server.choices import Choice
from vkq.server.worker import Worker

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics(Collector):
    def __init__(self, worker: Worker, scheduler: Scheduler) -> None:
        self._worker, self._scheduler = worker, scheduler
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "vkq_requests", "Completion requests, by status.", ["status"], registry=registry
        )
        self.first_token = Histogram(
            "vkq_first_token_seconds",
            "Time to the first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.duration = Histogram(
            "vkq_request_seconds", "Time to the last token.", buckets=_SECONDS, registry=registry
        )
        self._prompt = Counter("vkq_prompt_tokens", "Tokens in prompts.", registry=registry)
        self._cached = Counter(
            "vkq_cached_tokens", "Prompt tokens found in the KV cache.", registry=registry
        )
        self._generated = Counter("vkq_generated_tokens", "Tokens in answers.", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_tokens(self, choice: Choice) -> None:
        if choice.request.cached is not None:  # the request has begun
            self._prompt.inc(choice.prompt_tokens)
            self._cached.inc(choice.request.cached)
            self._generated.inc(choice.answer.generated)

    def collect(self) -> Iterator[Metric]:
        scheduler, (running, waiting) = self._scheduler, self._worker.counts()
        yield GaugeMetricFamily("vkq_healthy", "1 if /health passes.", not self._worker.failure)
        yield GaugeMetricFamily("vkq_slots", "Requests that can run at once.", scheduler.width)
        yield GaugeMetricFamily("vkq_requests_running", "Requests with a slot.", running)
        yield GaugeMetricFamily("vkq_requests_waiting", "Requests without a slot.", waiting)
        yield CounterMetricFamily(
            "vkq_drafted_tokens", "Tokens drafted for speculation.", scheduler.drafted
        )
        yield CounterMetricFamily(
            "vkq_accepted_tokens", "Drafted tokens that were accepted.", scheduler.accepted
        )
