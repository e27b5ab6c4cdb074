"""Records what the code under test reports to the user."""

from contextlib import contextmanager

from ntx_gds.report import Reporter


class Recorder(Reporter):
    """Keeps notes and warnings as lines of `text`, and progress bars as [done, total] in `bars`."""

    def __init__(self):
        self.text = ""
        self.bars = []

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
