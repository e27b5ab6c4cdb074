"""This module pairs keys with end tags, in the text after a place where a raw value may end."""


class OpenKeys:
    """Counts the keys that wait for an end tag.

    A key that is only mentioned opens nothing. To count, it must start a line, or directly follow
    a call's name or an end tag. A call that starts in a sentence is likely a string in source code,
    so its keys lapse when that line ends.

    Attributes:
        has_lapsed: Some key has lapsed, so an end tag that seems to have no key may be that one's.
    """

    def __init__(self) -> None:
        self.has_lapsed = False
        self._count = 0
        self._count_before_inline_call: int | None = None
        self._expects_key = True

    def pass_text(self, text: str) -> None:
        """Takes text that is none of the tags below."""
        if text.strip():
            self._expects_key = False
        if "\n" in text and self._count_before_inline_call is not None:
            self.has_lapsed |= self._count > self._count_before_inline_call
            self._count = min(self._count, self._count_before_inline_call)
            self._count_before_inline_call = None

    def start_call(self, *, is_inline: bool) -> None:
        self._expects_key = True
        if is_inline and self._count_before_inline_call is None:
            self._count_before_inline_call = self._count

    def open(self, *, starts_line: bool) -> None:
        if self._expects_key or starts_line:
            self._count += 1
        self._expects_key = False

    def close(self, *, is_followed_by_text: bool) -> bool:
        """Takes an end tag. Returns whether a key was waiting for one."""
        has_key = self._count > 0
        if has_key and not is_followed_by_text:
            self._count -= 1
        self._expects_key = True
        return has_key
