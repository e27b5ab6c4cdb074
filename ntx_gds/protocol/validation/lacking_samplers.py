"""A request that asks for a sampler which we lack is answered without it, and the log says so.

Front ends send the settings of every sampler that any server has, so a refusal would lock them out.
"""

import threading
from collections.abc import Iterator
from typing import Any

from ntx_gds.report import Reporter
from ntx_gds.sampling.sampler_config import DEFAULT_SAMPLERS, MAX_SAMPLERS, sampler_names

# Each field has the value with which it asks for nothing.
_NEUTRAL_VALUES = {
    "mirostat": 0,
    "mirostat_mode": 0,
    "dynatemp_range": 0,
    "dynamic_temperature": False,
    "tfs_z": 1,
    "tfs": 1,
    "top_a": 0,
    "smoothing_factor": 0,
    "skew": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
}
_OFF_WHEN_NEGATIVE = ("adaptive_target", "adaptive_p")
_MAX_SAMPLERS_CHARS = 4096
_MAX_NAMED = 64  # Clients choose the names in `samplers`, and must not fill the log with them.


class LackingSamplers:
    """Names each lacking sampler when a request first asks for it. Threads may share one."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._named: set[str] = set()
        self._lock = threading.Lock()

    def report(self, body: object) -> None:
        if not isinstance(body, dict):
            return
        for name in _asked_for(body):
            with self._lock:
                if name in self._named or len(self._named) >= _MAX_NAMED:
                    continue
                self._named.add(name)
            self._reporter.warn(
                f"A request asks for {name}, which ntx-gds lacks. Requests are answered without it."
            )


def _asked_for(body: dict[str, Any]) -> Iterator[str]:
    for field, neutral_value in _NEUTRAL_VALUES.items():
        if body.get(field) not in (None, neutral_value):
            yield field
    for field in _OFF_WHEN_NEGATIVE:
        value = body.get(field)
        if isinstance(value, int | float) and value is not False and value >= 0:
            yield field

    samplers = body.get("samplers")
    if isinstance(samplers, list):
        samplers = [name for name in samplers[:MAX_SAMPLERS] if isinstance(name, str)]
    if isinstance(samplers, list | str) and len(samplers) <= _MAX_SAMPLERS_CHARS:
        for name in sampler_names(samplers):
            # Adaptive-p's place in the list means nothing without its target.
            if name not in (*DEFAULT_SAMPLERS, "adaptive_p"):
                yield f"the sampler {name[:40]!a}"
