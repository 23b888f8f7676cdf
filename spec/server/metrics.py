"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from spec.engine.loop import Loop
from spec.engine.request import Request

SECONDS = [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300]


class Metrics:
    """One server's Prometheus counters, gauges and histograms, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.ready = self._gauge("ready", "1 while /health is ready")
        self.errors = self._counter("errors", "Requests that were refused or failed", "status")
        self.finished = self._counter("finished", "Choices that have ended", "reason")
        self.prompt = self._counter("prompt_tokens", "Prompt tokens, cached ones included")
        self.cached = self._counter("cached_tokens", "Prompt tokens that were found in the cache")
        self.new = self._counter("completion_tokens", "New tokens")
        self.rounds = self._counter("rounds", "Rounds, counted for each choice")
        self.drafted = self._counter("drafted_tokens", "Drafts sent to the target")
        self.accepted = self._counter("accepted_tokens", "Drafts that it kept")
        self.first, self.last = (
            Histogram(
                f"spec_{which}_token_seconds",
                f"From queueing to the {which} token",
                buckets=SECONDS,
                registry=self.registry,
            )
            for which in ("first", "last")
        )

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"spec_{name}", meaning, registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"spec_{name}", meaning, labels, registry=self.registry)

    def watch(self, loop: Loop) -> None:
        pages = loop.store.pages
        self._gauge("running", "Choices in the batch").set_function(lambda: len(loop.running))
        self._gauge("waiting", "Choices in the queue").set_function(lambda: len(loop.waiting))
        self._gauge("pages", "Pages of the cache").set(len(pages.owners))
        self._gauge("pages_used", "Those that a request holds").set_function(lambda: len(pages.owners) - pages.room)

    def count(self, request: Request, tokens: int, rounds: int, seconds: float) -> None:
        """Counts what a request has gained since it had that many new tokens and rounds."""
        gained = len(request.tokens) - len(request.prompt_ids) - tokens
        self.new.inc(gained)
        if gained and not tokens:
            self.prompt.inc(len(request.prompt_ids))
            self.cached.inc(request.shared)
            self.first.observe(seconds)
        for round in request.rounds[rounds:]:
            self.rounds.inc()
            self.drafted.inc(len(round.draft))
            self.accepted.inc(round.accepted)
        if request.finish_reason:
            self.finished.labels(request.finish_reason).inc()
            self.last.observe(seconds)
