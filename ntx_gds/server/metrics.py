"""This module defines the Prometheus metrics that /metrics serves.

A scrape never touches the engine. The engine thread takes a snapshot between passes, so a scrape
neither waits for a pass nor sees half of one.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ntx_gds.runner.stats import PhaseStats
from ntx_gds.scheduler.loop import EngineLoop

_Value = float | Mapping[Any, float]  # A metric with a label has a number for each of its values.
EngineSnapshot = dict[str, _Value]  # This is keyed by metric name.


class _EngineMetric(NamedTuple):
    help: str
    read: Callable[[EngineLoop], _Value]
    label: str = ""


def _by_phase(read: Callable[[PhaseStats], float]) -> Callable[[EngineLoop], _Value]:
    return lambda engine: {"prefill": read(engine.prefill), "decode": read(engine.decode)}


# A name that ends in `_total` is a counter. Any other is a gauge.
_ENGINE_METRICS = {
    "ntx_weight_bytes": _EngineMetric(
        help="Weights held in each tier.",
        read=lambda engine: engine.runner.pool.weight_bytes,
        label="tier",
    ),
    "ntx_streamed_bytes_total": _EngineMetric(
        help="Weights streamed.",
        read=lambda engine: dict(engine.runner.weights.traffic.streamed_bytes),
        label="tier",
    ),
    "ntx_cpu_bytes_total": _EngineMetric(
        help="Weights that the CPU's cores computed on in RAM, in place of streaming them.",
        read=lambda engine: engine.runner.weights.traffic.cpu_bytes,
    ),
    "ntx_disk_wait_seconds_total": _EngineMetric(
        help="Time during which a read of an expert was outstanding.",
        read=lambda engine: engine.runner.weights.traffic.disk_wait_s,
    ),
    "ntx_expert_uses_total": _EngineMetric(
        help="Experts, by where they were found.",
        read=lambda engine: dict(engine.runner.weights.traffic.expert_uses),
        label="tier",
    ),
    "ntx_passes_total": _EngineMetric(
        help="Passes over the weights.",
        read=_by_phase(lambda stats: stats.passes),
        label="phase",
    ),
    "ntx_pass_tokens_total": _EngineMetric(
        help="Tokens read or generated in passes.",
        read=_by_phase(lambda stats: stats.tokens),
        label="phase",
    ),
    "ntx_pass_seconds_total": _EngineMetric(
        help="Time spent in passes.",
        read=_by_phase(lambda stats: stats.seconds),
        label="phase",
    ),
    "ntx_tokens_per_pass": _EngineMetric(
        help="The mean since the start.",
        read=_by_phase(lambda stats: stats.tokens_per_pass),
        label="phase",
    ),
    "ntx_generated_tokens_total": _EngineMetric(
        help="Tokens generated.",
        read=lambda engine: engine.generated_tokens,
    ),
    "ntx_kv_pages": _EngineMetric(
        help="Pages in the KV cache.",
        read=lambda engine: engine.pages_total,
    ),
    "ntx_kv_pages_in_use": _EngineMetric(
        help="Pages held by sequences, not by cached prefixes.",
        read=lambda engine: engine.pages_in_use,
    ),
    "ntx_sequences": _EngineMetric(
        help="Answers.",
        read=lambda engine: {"running": len(engine.running), "waiting": len(engine.waiting)},
        label="state",
    ),
    "ntx_prefill_tokens_left": _EngineMetric(
        help="Tokens that the running sequences have yet to prefill.",
        read=lambda engine: engine.prompt_tokens_left,
    ),
    "ntx_preemptions_total": _EngineMetric(
        help="Sequences set aside for lack of pages.",
        read=lambda engine: engine.preemptions,
    ),
}


def take_snapshot(engine: EngineLoop) -> EngineSnapshot:
    """Copies the engine's numbers. Call it on the engine thread, between passes."""
    return {name: metric.read(engine) for name, metric in _ENGINE_METRICS.items()}


class Metrics(Collector):
    """Counts the server's requests, and reports them with the engine's latest snapshot.

    `get_snapshot` returns None until the model has loaded.
    """

    def __init__(
        self, get_snapshot: Callable[[], EngineSnapshot | None], is_ready: Callable[[], bool]
    ) -> None:
        self._get_snapshot = get_snapshot
        self._is_ready = is_ready
        self.open_requests = 0
        self.registry = CollectorRegistry()
        self.requests = Counter(
            "ntx_requests",
            "Completion requests that have ended.",
            labelnames=["status"],
            registry=self.registry,
        )
        self.prompt_tokens = Counter(
            "ntx_prompt_tokens",
            "Prompt tokens of answers.",
            labelnames=["source"],
            registry=self.registry,
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics that are read at each scrape. The registry calls it."""
        yield GaugeMetricFamily(
            "ntx_ready", "1 while the engine is loaded and alive.", self._is_ready()
        )
        yield GaugeMetricFamily(
            "ntx_open_requests", "Completion requests in the server.", self.open_requests
        )
        snapshot = self._get_snapshot() or {}
        for name, value in snapshot.items():
            yield _make_family(name, value)


def _make_family(name: str, value: _Value) -> Metric:
    metric = _ENGINE_METRICS[name]
    family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    if not isinstance(value, Mapping):
        return family_class(name, metric.help, value)
    family = family_class(name, metric.help, labels=[metric.label])
    for label_value, number in value.items():
        family.add_metric([label_value], number)
    return family
