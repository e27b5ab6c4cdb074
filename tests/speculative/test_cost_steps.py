"""The speculator decodes made-up text on a made-up machine, whose cores speed up small passes."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from ntx_gds.speculative.pass_times import PassTimes
from ntx_gds.speculative.speculator import Speculator
from ntx_gds.speculative.tree_sizing import TreeSizer
from tests.speculative.test_tree_sizing import (
    DRAFT_S,
    GOOD_PATH_PROBS,
    USELESS_PATH_PROBS,
    best_speedup,
    simulated_speedup,
)

TREE_S = 0.5
VOCAB_SIZE = 2000
SEEDS = range(3)


def prose(rng, length, quote_rate=0.02):
    """Returns tokens of a Zipf distribution, which now and then repeat a few earlier ones."""
    weights = 1 / np.arange(1, VOCAB_SIZE + 1)
    fresh = iter(rng.choices(range(VOCAB_SIZE), weights, k=length))
    tokens = [next(fresh)]
    while len(tokens) < length:
        if rng.random() < quote_rate:
            start = rng.randrange(len(tokens))
            tokens += tokens[start : start + rng.randint(2, 4)]
        else:
            tokens.append(next(fresh))
    return tokens[:length]


def dense_pass_s(step):
    """Returns the times of a streamed dense model. From 400 rows on, the GPU bounds them."""
    return lambda rows: TREE_S / step if rows == 1 else TREE_S * max(1, rows / 400)


class Request:
    def __init__(self, prompt, num_tokens):
        self.token_ids = list(prompt)
        self.remaining_tokens = num_tokens


class Machine:
    """Runs `--draft auto` on a streamed dense model. Its timings are off by up to 5%."""

    def __init__(self, pass_s, seed, worker_cpus=(1, 2)):
        self.pass_s = pass_s
        self.rng = random.Random(seed)
        self.passes = []  # These are the rows of the last answer's passes.
        plan = SimpleNamespace(
            capacity=SimpleNamespace(tree_nodes=128),
            max_floor=0,
            floor_for=lambda nbytes: 0,
            streams_units_at=lambda floor: True,
            placement=SimpleNamespace(bytes_at=lambda floor: {"ram": 1}),
            experts=SimpleNamespace(bytes_in=lambda tier, floor: 0),
        )
        self.runner = SimpleNamespace(
            plan=plan,
            backend=SimpleNamespace(worker_cpus=worker_cpus),
            weights=SimpleNamespace(is_streaming=True),
            kv=SimpleNamespace(pool_bytes=lambda top: 0),
            pages=SimpleNamespace(top=0),
        )
        self.speculator = Speculator(self.runner, None, fixed_size=False)

    def run_pass(self, num_rows):
        seconds = self.pass_s(num_rows)
        timed_s = seconds * self.rng.uniform(0.95, 1.05)
        stopwatch = SimpleNamespace(is_typical=lambda: True, seconds=lambda: timed_s)
        self.speculator.record_pass(num_rows, stopwatch)
        return seconds

    def decode_s(self, prompt, answer, *, times_prompt=True):
        """Returns how long it takes to decode the answer."""
        if times_prompt:
            self.run_pass(len(prompt))
        request = Request(prompt, len(answer))
        upcoming = iter(answer)
        self.passes = []
        total_s = 0.0
        while request.remaining_tokens:
            trees = self.speculator.propose([request], max_nodes=128)
            nodes = trees[request]
            self.passes.append(len(nodes))
            total_s += self.run_pass(len(nodes))

            sampled = []
            node = nodes[0]
            while node in nodes:
                sampled.append(next(upcoming))
                node = node.children.get(sampled[-1])
            request.token_ids += sampled
            request.remaining_tokens -= len(sampled)
            self.speculator.record_cycle(trees, {request: sampled})
        return total_s


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("step", [1.3, 2, 4])
@pytest.mark.parametrize(
    ("prompt_length", "answer_length", "times_prompt"),
    [(200, 200, True), (200, 200, False), (4000, 600, True)],
)
def test_lookup_costs_prose_next_to_nothing(seed, step, prompt_length, answer_length, times_prompt):
    text = prose(random.Random(seed), prompt_length + answer_length)
    machine = Machine(dense_pass_s(step), seed)
    prompt = text[:prompt_length]
    seconds = machine.decode_s(prompt, text[prompt_length:], times_prompt=times_prompt)
    assert seconds <= 1.02 * answer_length * machine.pass_s(1)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("step", [1, 2, 4])
@pytest.mark.parametrize("prose_length", [0, 300])
def test_copied_text_still_goes_through_trees(seed, step, prose_length):
    text = prose(random.Random(seed), 600 + prose_length)
    prompt = text[:600]
    machine = Machine(dense_pass_s(step), seed)
    machine.decode_s(prompt, text[600:])
    seconds = machine.decode_s(prompt, prompt[100:])
    assert seconds < 0.5 * 500 * machine.pass_s(1)
    assert max(machine.passes) >= 32


@pytest.mark.parametrize("seed", SEEDS)
def test_cores_that_do_not_help_leave_lookup_its_gain(seed):
    text = prose(random.Random(seed), 800, quote_rate=0.1)
    with_cores = Machine(dense_pass_s(1), seed).decode_s(text[:200], text[200:])
    without_cores = Machine(dense_pass_s(1), seed, worker_cpus=()).decode_s(text[:200], text[200:])
    assert without_cores < 0.95 * 600 * TREE_S
    assert with_cores < 1.02 * without_cores


@pytest.mark.parametrize("seed", SEEDS)
def test_a_share_that_takes_some_passes_to_tune_is_found(seed):
    plain_steps = iter(np.linspace(1, 3, 8))
    machine = Machine(lambda rows: TREE_S / (next(plain_steps, 3) if rows == 1 else 1), seed)
    text = prose(random.Random(seed), 4300)
    machine.decode_s(text[:4000], text[4000:])
    assert machine.passes[30:].count(1) >= 0.99 * len(machine.passes[30:])


def test_a_stalled_tree_does_not_end_drafting():
    text = prose(random.Random(0), 2000)
    machine = Machine(lambda rows: 20 * TREE_S, seed=0)
    machine.run_pass(8)
    machine.pass_s = dense_pass_s(3)
    machine.decode_s(text[:400], text[:400])
    assert len(machine.passes) < 100


@pytest.mark.parametrize("step_rows", [1, 16])
def test_no_estimate_crosses_a_step(step_rows):
    pass_times = PassTimes([step_rows])
    pass_times.record(step_rows, 0.1)
    pass_times.record(100, 0.4)
    below, above = pass_times.estimate_s(np.array([step_rows, step_rows + 1]))
    assert below == pytest.approx(0.1)
    assert 0.3 <= above <= 0.4


def test_a_few_unlucky_trees_do_not_switch_a_draft_model_off():
    sizer = TreeSizer(256, steps=[1])
    sizer.pass_times.record(1, TREE_S / 4)
    for _ in range(3):
        sizer.pass_times.record(256, TREE_S)
        sizer.record_cycle(num_requests=1, num_rows=256, num_tokens=1, seconds=TREE_S + DRAFT_S)
    assert sizer.drafting_pays


def moe_pass_s(rows):
    """More rows miss more of the experts, and the cores take 60% of the misses of up to 16."""
    link_s = 1 - (1 - 8 / 128) ** rows
    return 0.01 + (0.4 * link_s if rows <= 16 else link_s)


@pytest.mark.parametrize(
    ("pass_s", "steps"),
    [
        (dense_pass_s(2), [1]),
        (dense_pass_s(4), [1]),
        (lambda rows: 0.15 if rows == 1 else max(0.4, rows / 150), [1]),
        (lambda rows: 8 * moe_pass_s(rows), [16]),
        (lambda rows: 8 * moe_pass_s(rows) + (0.2 if rows == 1 else 0.6), [1, 16]),
        (lambda rows: 0.2 if rows <= 16 else 0.6, [16]),
    ],
    ids=["dense-2", "dense-4", "knee", "moe", "moe-with-units", "flat-moe"],
)
def test_a_draft_model_comes_near_the_best_size(pass_s, steps):
    best = max(best_speedup(pass_s), 1)
    assert simulated_speedup(pass_s, GOOD_PATH_PROBS, steps) > 0.95 * best
    assert simulated_speedup(pass_s, USELESS_PATH_PROBS, steps) > 0.97
