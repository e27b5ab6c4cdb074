"""Tests which worker gets which item, with no cluster."""

import random
from itertools import islice

import pytest

from ntx_gds.jobs.assignments import Assignments
from ntx_gds.jobs.rows import Answer, BatchItem, Label


def assignments_of(count):
    unread = (BatchItem(Label(number, number, None), "", {}) for number in range(count))
    return Assignments(lambda max_items: list(islice(unread, max_items)))


def numbers(items):
    return [item.label.number for item in items]


def answers(items):
    return [Answer(item.label, {}) for item in items]


def test_a_late_workers_items_are_copied_last_and_only_once():
    assignments = assignments_of(4)
    late_items = assignments.assign("late", 2)
    assert numbers(assignments.assign("a", 1, ["late"])) == [2]
    assert numbers(assignments.assign("b", 2, ["late"])) == [3, 0]
    assert assignments.assign("a", 5) == []
    copies = assignments.assign("a", 5, ["late"])
    assert numbers(copies) == [1]

    assert numbers(assignments.finish("a", answers(copies))) == [1]
    assert numbers(assignments.finish("late", answers(late_items))) == [0]
    assert not assignments.is_busy("late")


@pytest.mark.parametrize("seed", range(30))
def test_each_item_gets_one_row_whoever_hangs_dies_or_comes_back(seed):
    rng = random.Random(seed)
    assignments = assignments_of(60)
    held = {worker: [] for worker in range(4)}
    late = set()
    written = []
    for _ in range(2000):
        worker = rng.choice(list(held))
        if worker != 0 and rng.random() < 0.01:
            assignments.drop(worker)
            del held[worker]
            late.discard(worker)
        elif worker != 0 and held[worker] and rng.random() < 0.2:
            late.add(worker)
        elif worker not in late or (worker == 1 and rng.random() < 0.2):
            late.discard(worker)
            written += assignments.finish(worker, answers(held[worker][:1]))
            del held[worker][:1]
            held[worker] += assignments.assign(worker, 3 - len(held[worker]), late)
    assert sorted(numbers(written)) == list(range(60))
