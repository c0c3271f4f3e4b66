"""`/metrics` serves these Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from rollout.server.reply import Done

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_LOAD = {
    "requests": "Choices that run or wait.",
    "rows": "Sequences that hold KV cache on the hf back end.",
    "conversations": "Conversations whose thoughts are stored.",
}


class Metrics:
    def __init__(self, load: Callable[[], dict[str, int]]) -> None:
        self.registry = CollectorRegistry()
        self.refused = self._counter("refused_requests", "Requests that got an error, by its status.", "status")
        self._finished = self._counter("finished_choices", "Choices that were answered, by their ending.", "end_reason")
        self._prompt_tokens = self._counter("prompt_tokens", "Positions before the replies.")
        self._cached_tokens = self._counter("cached_tokens", "Prompt positions that were still in the KV cache.")
        self._text_tokens = self._counter("text_tokens", "Generated text tokens.")
        self._latent_steps = self._counter("latent_steps", "Generated latent steps.")
        self._merged_tokens = self._counter("merged_tokens", "Tokens inside merged thoughts.")
        self._forward_passes = self._counter("forward_passes", "Generated positions, less accepted drafts.")
        self._tool_calls = self._counter("tool_calls", "Tool calls, by who runs them.", "side")
        self.first_token = self._histogram("time_to_first_token", "Time from a request to its choice's first output.")
        self._latency = self._histogram("e2e_request_latency", "Time from a request to its choice's end.")
        for name, meaning in _LOAD.items():
            gauge = Gauge(f"hybridlink_{name}", meaning, registry=self.registry)
            gauge.set_function(lambda name=name: load()[name])  # type: ignore[misc]

    def count(self, done: Done, seconds: float) -> None:
        self._finished.labels(done.end_reason).inc()
        self._prompt_tokens.inc(done.prompt_tokens)
        self._cached_tokens.inc(done.cached_tokens)
        self._text_tokens.inc(done.turn.text_tokens)
        self._latent_steps.inc(done.turn.latent_steps)
        self._merged_tokens.inc(done.turn.merged_tokens)
        self._forward_passes.inc(done.turn.forward_passes)
        self._tool_calls.labels("server").inc(done.turn.tool_calls)
        self._tool_calls.labels("client").inc(len(done.message.tool_calls or ()))
        self._latency.observe(seconds)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"hybridlink_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"hybridlink_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)
