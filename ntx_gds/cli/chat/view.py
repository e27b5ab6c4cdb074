"""Shows an answer as it arrives: as Markdown on a terminal, and as it is anywhere else."""

import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from rich.console import Group
from rich.live import Live
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from ntx_gds.cli.chat.markdown import DimStream, Layout, MarkdownStream
from ntx_gds.cli.output import TerminalReporter, console, print_text, printable, tell

_PAINT_INTERVAL_S = 0.1
_REST_PER_PAINT = 10  # painting holds the GIL, so it gets a tenth of the time at most


class PlainView(TerminalReporter):
    """The answer goes to stdout, and the reasoning to stderr."""

    @contextmanager
    def answer(self, stopping: Callable[[], bool]) -> Iterator[None]:
        self._in_reasoning = False
        yield
        self.show("", "\n")

    def show(self, reasoning: str, content: str) -> None:
        self._in_reasoning |= bool(reasoning)
        print(printable(reasoning), end="", file=sys.stderr, flush=True)
        if content and self._in_reasoning:
            self._in_reasoning = False
            tell("")
        print_text(content)

    def summarise(self, line: str) -> None:
        tell(line)


class TerminalView(PlainView):
    """Settled lines scroll away. Only the rest is repainted, and of that only what fits on the screen.

    A thread paints, so the screen stays alive during a long pass.
    """

    def __init__(self) -> None:
        self._console, self._spinner = console(), Spinner("dots", style="dim")
        self._pieces = SimpleQueue[tuple[str, str]]()
        self._live: Live | None = None
        self._activity = ""

    @contextmanager
    def answer(self, stopping: Callable[[], bool]) -> Iterator[None]:
        self._stream: DimStream | MarkdownStream = DimStream(self._console)
        self._open, self._reasoned = SegmentLines([]), False
        ended = threading.Event()
        live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        painter = threading.Thread(
            target=self._paint_until, args=(live, ended, stopping), name="painter"
        )
        with _no_echo(), live:
            self._live = live
            painter.start()
            try:
                yield
            finally:
                ended.set()
                painter.join()
                self._live = None
                self._take_pieces(live)
                self._lay(live, self._stream.push("", final=True))

    def show(self, reasoning: str, content: str) -> None:
        self._pieces.put((reasoning, content))

    def summarise(self, line: str) -> None:
        self._console.print(Text(line, "dim"), end="\n\n")

    @contextmanager
    def progress(
        self, label: str, total: float | None, *, in_bytes: bool = False
    ) -> Iterator[Callable[[float], None]]:
        if not self._live:
            with super().progress(label, total, in_bytes=in_bytes) as bar:
                yield bar
            return
        done, before, self._activity = 0.0, self._activity, label

        def advance(amount: float) -> None:
            nonlocal done
            done += amount
            self._activity = f"{label}: {done / total:.0%}" if total else label

        try:
            yield advance
        finally:
            self._activity = before

    def _paint_until(
        self, live: Live, ended: threading.Event, stopping: Callable[[], bool]
    ) -> None:
        rest_s = 0.0
        while not ended.wait(rest_s):
            started = time.thread_time()
            status = (
                "Stopping when this pass ends"
                if stopping()
                else self._activity or "Ctrl-C stops the answer"
            )
            self._spinner.update(text=Text(printable(status), "dim"))
            self._take_pieces(live)
            live.update(Group(self._open, self._spinner), refresh=True)
            rest_s = max(_PAINT_INTERVAL_S, _REST_PER_PAINT * (time.thread_time() - started))

    def _take_pieces(self, live: Live) -> None:
        pieces = [self._pieces.get() for _ in range(self._pieces.qsize())]
        if reasoning := "".join(piece[0] for piece in pieces):
            self._reasoned = True
            self._lay(live, self._stream.push(reasoning))
        if content := "".join(piece[1] for piece in pieces):
            if isinstance(self._stream, DimStream):
                last = self._stream.push("", final=True).settled
                self._lay(live, Layout(last + [[]] * self._reasoned, []))
                self._stream = MarkdownStream(self._console)
            self._lay(live, self._stream.push(content))

    def _lay(self, live: Live, layout: Layout) -> None:
        self._open = SegmentLines(layout.open[-max(1, self._console.height - 3) :], new_lines=True)
        live.update(Group(self._open, self._spinner))
        if layout.settled:
            self._console.print(SegmentLines(layout.settled, new_lines=True), end="", crop=False)
            live.refresh()


def make_view() -> PlainView:
    screen = console()
    return (
        TerminalView()
        if sys.stdout.isatty() and screen.is_terminal and not screen.is_dumb_terminal
        else PlainView()
    )


@contextmanager
def _no_echo() -> Iterator[None]:
    """Keys typed meanwhile would move the cursor under the painter. They wait for the next prompt."""
    before = termios.tcgetattr(sys.stdout)
    termios.tcsetattr(
        sys.stdout, termios.TCSANOW, [*before[:3], before[3] & ~termios.ECHO, *before[4:]]
    )
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdout, termios.TCSANOW, before)
