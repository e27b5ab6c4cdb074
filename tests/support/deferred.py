"""A CPU backend whose streams are queues, drained late and in a seeded order that respects only the fences."""

import random
import threading
from collections import deque

from ntx_gds.backend.base import Event
from ntx_gds.backend.cpu.backend import CpuBackend, CpuStream
from ntx_gds.report import Reporter


class Scheduler:
    def __init__(self, seed):
        self.random, self.lock, self.streams = random.Random(seed), threading.RLock(), []
        self.eagerness = self.random.choice([0.0, 0.3, 0.9])

    def step(self):
        """Runs the head of one stream that is not blocked."""
        ready = [stream for stream in self.streams if stream.queue and stream.queue[0][0]()]
        if ready:
            self.random.choice(ready).queue.popleft()[1]()
        return bool(ready)

    def until(self, reached):
        with self.lock:
            while not reached():
                assert self.step(), "deadlock"


class DeferredEvent(Event):
    def __init__(self, scheduler):
        self.scheduler, self.reached = scheduler, lambda: True

    def sync(self):
        self.scheduler.until(self.reached)


class DeferredStream(CpuStream):
    def __init__(self, scheduler):
        self.scheduler, self.queue = scheduler, deque()
        scheduler.streams.append(self)

    def run(self, work, ready=lambda: True):
        with self.scheduler.lock:
            self.queue.append((ready, work))
            while (
                self.scheduler.random.random() < self.scheduler.eagerness and self.scheduler.step()
            ):
                pass

    def record(self, event):
        flag = threading.Event()
        event.reached = flag.is_set
        self.run(flag.set)

    def wait(self, event):
        self.run(lambda: None, event.reached)

    def sync(self):
        self.scheduler.until(lambda: not self.queue)


class DeferredBackend(CpuBackend):
    def __init__(self, seed):
        super().__init__(Reporter())
        self.scheduler = Scheduler(seed)
        self.compute, self.copy = DeferredStream(self.scheduler), DeferredStream(self.scheduler)

    def event(self):
        return DeferredEvent(self.scheduler)
