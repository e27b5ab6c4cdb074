"""Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ntx_gds.scheduler.loop import EngineLoop

Reading = dict[str, float | Mapping[Any, float]]


class _Series(NamedTuple):
    help: str
    read: Callable[[EngineLoop], float | Mapping[Any, float]]
    label: str = ""


def _by_phase(field: str) -> Callable[[EngineLoop], dict[str, float]]:
    return lambda s: {"prefill": getattr(s.prefill, field), "decode": getattr(s.decode, field)}


def _by_tier(field: str) -> Callable[[EngineLoop], dict[str, float]]:
    return lambda s: dict(getattr(s.runner.weights.traffic, field))


_SERIES = {
    "ntx_weight_bytes": _Series(
        "Weights held in each tier.", lambda s: s.runner.plan.weight_bytes, "tier"
    ),
    "ntx_streamed_bytes_total": _Series("Weights streamed.", _by_tier("streamed_bytes"), "tier"),
    "ntx_expert_uses_total": _Series(
        "Experts, by where they were found.", _by_tier("expert_uses"), "tier"
    ),
    "ntx_passes_total": _Series("Passes over the weights.", _by_phase("passes"), "phase"),
    "ntx_pass_tokens_total": _Series(
        "Tokens read or generated in passes.", _by_phase("tokens"), "phase"
    ),
    "ntx_pass_seconds_total": _Series("Time spent in passes.", _by_phase("seconds"), "phase"),
    "ntx_tokens_per_pass": _Series(
        "The mean since the start.", _by_phase("tokens_per_pass"), "phase"
    ),
    "ntx_generated_tokens_total": _Series("Tokens generated.", lambda s: s.generated_tokens),
    "ntx_kv_pages": _Series("Pages in the KV cache.", lambda s: s.pages_total),
    "ntx_kv_pages_in_use": _Series(
        "Pages held by sequences, not by cached prefixes.", lambda s: s.pages_in_use
    ),
    "ntx_sequences": _Series(
        "Answers.", lambda s: {"running": len(s.running), "waiting": len(s.waiting)}, "state"
    ),
    "ntx_preemptions_total": _Series(
        "Sequences set aside for lack of pages.", lambda s: s.preemptions
    ),
}


def read_scheduler(engine: EngineLoop) -> Reading:
    """For the engine thread, between passes, so that a scrape neither waits for a pass nor sees half of one."""
    return {name: series.read(engine) for name, series in _SERIES.items()}


class Metrics(Collector):
    def __init__(self, reading: Callable[[], Reading | None], is_ready: Callable[[], bool]) -> None:
        self._reading, self._is_ready = reading, is_ready
        self.open_requests = 0
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "ntx_requests", "Completion requests that have ended.", ["status"], registry=registry
        )
        self.prompt_tokens = Counter(
            "ntx_prompt_tokens", "Prompt tokens of answers.", ["source"], registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "ntx_ready", "1 while the engine is loaded and alive.", self._is_ready()
        )
        yield GaugeMetricFamily(
            "ntx_open_requests", "Completion requests in the server.", self.open_requests
        )
        for name, value in (self._reading() or {}).items():
            series, kind = (
                _SERIES[name],
                CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily,
            )
            if not isinstance(value, Mapping):
                yield kind(name, series.help, value)
                continue
            family = kind(name, series.help, labels=[series.label])
            for label, number in value.items():
                family.add_metric([label], number)
            yield family
