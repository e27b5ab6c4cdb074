"""Parsers write an answer's parts here, and the writer makes the events that tell of them."""

from ntx_gds.protocol.events import Event, Part, PartEnded, PartGrew, PartKind, PartStarted


class PartWriter:
    """Collects parts in the order in which the model wrote them.

    White space next to a call is dropped. So while `may_call` is set, the white space at the end
    of a text waits for what comes next.
    """

    def __init__(self, *, may_call: bool) -> None:
        self.parts: list[Part] = []
        self.has_cut_header = False  # The text ended in a call before its name was certain.
        self._may_call = may_call
        self._events: list[Event] = []
        self._new_text: list[str] = []  # The last part has yet to grow by these pieces.
        self._held_space: list[str] = []

    def add(self, reasoning: str, text: str) -> None:
        """Adds what a `ReplySplitter` has returned."""
        self.add_reasoning(reasoning)
        self._add_text(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._release_space()
            self._add("reasoning", text)

    def start_call(self, name: str) -> None:
        """Starts a call, which is not whole before `finish_call`."""
        self._held_space.clear()
        self._start(Part("call", name, is_whole=False))

    def add_arguments(self, text: str) -> None:
        """Adds a piece of the arguments' JSON object, which must not be its last brace."""
        self._new_text.append(text)

    def finish_call(self) -> None:
        """Writes the last brace. Nothing else does, so only a whole call's arguments parse."""
        self._new_text.append("}")
        self.parts[-1].is_whole = True

    def add_whole_call(self, name: str, arguments: str) -> None:
        self.start_call(name)
        self.add_arguments(arguments.removesuffix("}"))
        self.finish_call()

    def finish(self) -> None:
        """Ends the last part."""
        if not self.parts:
            self._add("text", "".join(self._held_space))
        else:
            self._release_space()
        self._end_last_part()

    def take_events(self) -> list[Event]:
        """Returns the events that are new since the last call, and brings `parts` up to date."""
        self._grow()
        events = self._events
        self._events = []
        return events

    @property
    def _last_kind(self) -> PartKind | None:
        return self.parts[-1].kind if self.parts else None

    def _add_text(self, text: str) -> None:
        if self._last_kind == "call":
            text = text.lstrip()
        visible = text.rstrip() if self._may_call else text
        if visible:
            self._add("text", "".join(self._held_space) + visible)
            self._held_space.clear()
        self._held_space.append(text[len(visible) :])

    def _release_space(self) -> None:
        """Adds the held white space to its text. It never becomes a part of its own."""
        if self._last_kind == "text":
            self._new_text += self._held_space
        self._held_space.clear()

    def _add(self, kind: PartKind, text: str) -> None:
        if text and self._last_kind != kind:
            self._start(Part(kind))
        self._new_text.append(text)

    def _start(self, part: Part) -> None:
        self._end_last_part()
        self.parts.append(part)
        self._events.append(PartStarted(part))

    def _end_last_part(self) -> None:
        self._grow()
        if self.parts:
            self._events.append(PartEnded(self.parts[-1]))

    def _grow(self) -> None:
        text = "".join(self._new_text)
        self._new_text.clear()
        if text:
            self.parts[-1].text += text
            self._events.append(PartGrew(self.parts[-1], text))
