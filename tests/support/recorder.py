"""A Reporter that keeps what it is told."""

from contextlib import contextmanager

from ntx_gds.report import Reporter


class Recorder(Reporter):
    def __init__(self):
        self.text = ""
        self.bars = []  # [done, total]

    def note(self, message):
        self.text += f"{message}\n"

    warn = note

    @contextmanager
    def progress(self, label, total, *, in_bytes=False):
        bar = [0, total]
        self.bars.append(bar)

        def advance(amount):
            bar[0] += amount

        yield advance
