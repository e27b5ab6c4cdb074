"""A text reader lets a recursive-descent parser read an answer that is still being generated.

The parsers are generators. A step yields when it runs out of text, and is resumed there when more
has come, so read `yield from` as a call that may wait. No step decides anything before the text
that it needs is there. That is why the result does not depend on where the text was cut.
"""

from collections.abc import Callable, Container, Generator, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")
Step = Generator[None, None, _Result]

# Looking far ahead stops once this much has been read twice, which keeps parsing linear.
_FREE_REREAD_CHARS = 1 << 19
_REREADS_PER_CHAR = 8


class UnfinishedCallError(Exception):
    """Says that a call was cut off, or is beyond repair."""


class TextReader:
    """Holds an answer's text so far, and a position in it.

    A `match` method moves past what it finds, and stays where it was if it finds nothing.

    Attributes:
        ended_turn: The text is complete, and the model itself has ended it.
        stop_string: This came after the complete text, and is not part of it.
        was_reasoning_cut: A budget wrote the complete text's first `</think>`, and not the model.
    """

    def __init__(self) -> None:
        self.position = 0
        self.ended_turn = False
        self.stop_string = ""
        self.was_reasoning_cut = False
        self._chars: list[str] = []  # Unlike a string, a list grows without being copied.
        self._is_complete = False
        self._num_reread = 0

    def append(self, text: str) -> None:
        self._chars += text

    def complete(
        self, *, ended_turn: bool, stop_string: str, was_reasoning_cut: bool = False
    ) -> None:
        """Says that no more text will come, and why."""
        self._is_complete = True
        self.ended_turn = ended_turn
        self.stop_string = stop_string
        self.was_reasoning_cut = was_reasoning_cut

    @property
    def may_look_far(self) -> bool:
        """Tells whether a parser can afford to read far ahead and then rewind."""
        return self._num_reread < _FREE_REREAD_CHARS + _REREADS_PER_CHAR * self.position

    def rewind(self, position: int) -> None:
        self._num_reread += self.position - position
        self.position = position

    def since(self, start: int) -> str:
        """Returns the text from `start` to the position."""
        return "".join(self._chars[start : self.position])

    def behind(self, length: int) -> str:
        """Returns at most `length` characters that come just before the position."""
        return self.since(max(self.position - length, 0))

    def read_available(self, stop_chars: Container[str]) -> str:
        """Reads up to one of the characters, or as far as the text has come. It never waits."""
        start = self.position
        chars = self._chars
        end = start
        while end < len(chars) and chars[end] not in stop_chars:
            end += 1
        self.position = end
        return self.since(start)

    def peek(self) -> Step[str]:
        """Returns the next character, or "" at the end of the complete text."""
        while self.position == len(self._chars):
            if self._is_complete:
                return ""
            yield
        return self._chars[self.position]

    def read_char(self) -> Step[str]:
        char = yield from self.peek()
        self.position += len(char)
        return char

    def read_while(self, accepts: Callable[[str], object], limit: int | None = None) -> Step[str]:
        """Reads the characters that a function accepts, but no more than `limit`."""
        start = self.position
        while self.position - start != limit:
            char = yield from self.peek()
            if not char or not accepts(char):
                break
            self.position += 1
        return self.since(start)

    def read_space(self) -> Step[str]:
        return (yield from self.read_while(str.isspace))

    def read_rest(self) -> Step[str]:
        """Waits until the text is complete, and reads all of it."""
        yield from self.wait_for_end()
        return self.read_available("")

    def wait_for_end(self) -> Step[bool]:
        """Waits until the text is complete, without moving. Returns `ended_turn`."""
        while not self._is_complete:
            yield
        return self.ended_turn

    def match(self, text: str) -> Step[bool]:
        """Matches exactly this text."""
        start = self.position
        for char in text:
            if (yield from self.read_char()) != char:
                self.rewind(start)
                return False
        return True

    def match_any(self, texts: Iterable[str]) -> Step[bool]:
        for text in texts:
            if (yield from self.match(text)):
                return True
        return False

    def match_tag(self, tag: str) -> Step[bool]:
        """Matches a delimiter, with any white space before and in it. A blank one never matches."""
        start = self.position
        for word in tag.split():
            yield from self.read_space()
            if not (yield from self.match(word)):
                self.rewind(start)
                return False
        return self.position > start

    def match_any_tag(self, tags: Iterable[str]) -> Step[bool]:
        for tag in tags:
            if (yield from self.match_tag(tag)):
                return True
        return False

    def match_end_tag(self, tag: str) -> Step[bool]:
        """Matches a tag that ends a call. The stop string may supply it, or the rest of it."""
        if (yield from self.match_tag(tag)):
            return True
        start = self.position
        if tag and (yield from self.match_cut_tag(tag)):
            if (self.since(start) + self.stop_string).lstrip().startswith(tag):
                return True
            self.rewind(start)
        return False

    def match_cut_tag(self, tag: str) -> Step[bool]:
        """Matches the rest of the text, if that is no more than the start of a tag."""
        start = self.position
        yield from self.read_space()
        for char in tag:
            if not (yield from self.match(char)):
                break
        if not (yield from self.peek()):
            return True
        self.rewind(start)
        return False

    def at_end(self) -> Step[bool]:
        """Tells whether only white space is left."""
        return (yield from self.look(self.match_cut_tag("")))

    def look(self, step: Step[_Result]) -> Step[_Result]:
        """Returns a step's result, and goes back to where the step began."""
        start = self.position
        result = yield from step
        self.rewind(start)
        return result
