"""`ExpertOps` in NumPy."""

import numpy as np

from ntx_gds.backend.cpu_ops import CpuOps, as_array, queued, sigmoid
from ntx_gds.backend.extra.experts import Expert, ExpertOps, Routing, Rule
from ntx_gds.backend.ops import Linear
from ntx_gds.backend.tensor import Array, Tensor


class CpuExpertOps(CpuOps, ExpertOps):
    @queued
    def route(self, x: Tensor, norm: Tensor, router: Linear, favour: Tensor | None, rule: Rule, out: Routing) -> None:
        as_array(out.normed)[:] = h = self._norm(as_array(x), norm)
        logits = self._apply(router, h).astype(np.float64)
        scores = sigmoid(logits) if rule.sigmoid else _shares(np.exp(logits - logits.max(1, keepdims=True)))
        merits = scores + as_array(favour) if favour else scores.copy()
        if rule.groups > 1:
            grouped = merits.reshape(len(h), rule.groups, -1)
            losers = _best_first(np.sort(grouped)[..., -2:].sum(-1))[:, rule.groups_used :]
            grouped[np.arange(len(h))[:, None], losers] = -np.inf
        as_array(out.picks)[:] = picks = _best_first(merits)[:, : rule.used]
        weights = np.take_along_axis(scores, picks, axis=1)
        as_array(out.weights)[:] = rule.scale * (_shares(weights) if rule.normalise else weights)

    def group(self, picks: Tensor, experts: int, out: Tensor) -> Array:
        self._sync()
        chosen = as_array(picks).ravel()
        as_array(out)[: len(chosen)] = np.argsort(chosen, kind="stable")
        return np.bincount(chosen, minlength=experts)

    @queued
    def add_expert(self, routing: Routing, picks: Tensor, expert: Expert, x: Tensor) -> None:
        rows, _, y = self._weighted(routing, picks, expert)
        as_array(x)[rows] += y

    @queued
    def run_expert(self, routing: Routing, picks: Tensor, expert: Expert, out: Tensor) -> None:
        rows, ranks, y = self._weighted(routing, picks, expert)
        as_array(out)[rows, ranks] = y

    @queued
    def add_picks(self, results: Tensor, x: Tensor) -> None:
        for y in as_array(results).swapaxes(0, 1):
            as_array(x)[:] += y

    @queued
    def add_shared(self, normed: Tensor, expert: Expert, valve: Linear | None, x: Tensor) -> None:
        h = as_array(normed)
        as_array(x)[:] += self._expert(expert, h) * (sigmoid(self._apply(valve, h)) if valve else 1)

    def _weighted(self, routing: Routing, picks: Tensor, expert: Expert) -> tuple[Array, Array, Array]:
        rows, ranks = np.divmod(as_array(picks), routing.picks.shape[1])
        y = self._expert(expert, as_array(routing.normed)[rows])
        return rows, ranks, as_array(routing.weights)[rows, ranks, None] * y

    def _expert(self, expert: Expert, h: Array) -> Array:
        gate, up, down, clamped = expert
        if not clamped:
            return self._gated(h, gate, up, down)
        g, u = np.minimum(self._apply(gate, h), 7), np.clip(self._apply(up, h), -7, 7)
        return self._apply(down, g * sigmoid(1.702 * g) * (u + 1))


def _best_first(values: Array) -> Array:
    return np.argsort(-values, kind="stable")


def _shares(values: Array) -> Array:
    shares: Array = values / (values.sum(1, keepdims=True) + 1e-20)
    return shares
