"""A stop matcher ends a text, as it arrives, before the first of some stop strings."""

from collections.abc import Sequence

from ntx_gds.errors import NtxError


class StopMatcher:
    """Ends a text before the stop string that is completed first, however the text is cut up."""

    def __init__(self, stops: Sequence[str]) -> None:
        if "" in stops:
            raise NtxError("a stop string is empty, so it would end the text at once. Remove it.")
        self.stop_string: str | None = None
        self._stops = tuple(stops)
        self._held_text = ""

    def push(self, new_text: str, *, final: bool) -> str:
        """Returns the new text, less any end that may start a stop string, unless it is `final`."""
        if self.stop_string:
            return ""
        if not self._stops:
            return new_text

        text = self._held_text + new_text
        self.stop_string = self._find_stop(text)
        if self.stop_string:
            return text[: text.index(self.stop_string)]

        num_certain = len(text) if final else self._find_partial_stop(text)
        self._held_text = text[num_certain:]
        return text[:num_certain]

    def _find_stop(self, text: str) -> str | None:
        """Returns the stop string that ends first. Of a tie, the longest wins."""
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if not matches:
            return None
        _, _, first_stop = min(matches)
        return first_stop

    def _find_partial_stop(self, text: str) -> int:
        """Returns where the longest suffix that begins a stop string starts, or else the length."""
        for start in range(len(text)):
            suffix = text[start:]
            if any(stop.startswith(suffix) for stop in self._stops):
                return start
        return len(text)
