"""This module builds the prompts for fill-in-the-middle (FIM), with the tokens of llama-server.

    FIM_REP project  FIM_SEP name text ...  FIM_SEP name  FIM_PRE prefix FIM_SUF suffix FIM_MID

The part before FIM_PRE shows the model other files of the project. Only /infill has it.
"""

import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ntx_gds.protocol.errors import RequestError
from ntx_gds.tokenizer.context_limit import ContextLimit
from ntx_gds.tokenizer.tokenizer import Tokenizer

_REQUIRED_ROLES = ("fim_pre", "fim_suf", "fim_mid")
_ROLES = (*_REQUIRED_ROLES, "fim_pad", "fim_rep", "fim_sep")

# Editors send no name for the project or for the current file. These are llama-server's.
_PROJECT_NAME = "myproject"
_CURRENT_FILE_NAME = "filename"
_SEPARATOR_WITHOUT_TOKEN = "\n\n--- snippet ---\n\n"

_PREFIX_SHARE = 3 / 4  # Where the two do not fit, the prefix gets this share of the room.
# A text is cut to so many characters for each token of room, before it is tokenized.
_MAX_CHARS_PER_TOKEN = 16
_NO_LIMIT = ContextLimit(sys.maxsize)  # Only with a limit does the tokenizer let others run.


class Snippet(NamedTuple):
    """Holds a part of another file."""

    filename: str
    text: str


class FittedPrompt(NamedTuple):
    """Holds a prompt, and whether any text was left out of it."""

    token_ids: list[int]
    is_truncated: bool


class FimFormat:
    """Builds one model's prompts. `param` is the field to blame if the model has no FIM tokens."""

    def __init__(self, tokenizer: Tokenizer, param: str) -> None:
        self._tokenizer = tokenizer
        self._roles = tokenizer.vocabulary.roles
        if not all(role in self._roles for role in _REQUIRED_ROLES):
            raise RequestError(
                "This model has no fill-in-the-middle tokens, so it can only continue a text. "
                "Use a model that was trained for it, such as Qwen2.5-Coder.",
                param=param,
                code="unsupported_parameter",
            )
        # The tokenizer finds a user-defined token in any text, so such a marker is cut in two.
        texts = tokenizer.vocabulary.texts
        markers = {texts[self._roles[role]] for role in _ROLES if role in self._roles}
        markers &= tokenizer.specials.user_defined
        cuts = [f"(?<={re.escape(text[0])})(?={re.escape(text[1:])})" for text in markers]
        self._inside_marker = re.compile("|".join(cuts)) if cuts else None

    def encode(self, text: str, limit: ContextLimit = _NO_LIMIT) -> list[int]:
        """Tokenizes a user's text, in which no control token or FIM marker has any effect."""
        parts = self._inside_marker.split(text) if self._inside_marker else [text]
        token_ids: list[int] = []
        for part in parts:
            token_ids += self._tokenizer.encode(
                part, add_bos=False, parse_special=False, limit=limit
            )
            limit.check_at_least(len(token_ids))
        return token_ids

    def frame(self, prefix_ids: Sequence[int], suffix_ids: Sequence[int]) -> list[int]:
        """Returns the prompt whose answer is the text between the two."""
        bos_id = self._tokenizer.bos_id
        start = [bos_id] if self._tokenizer.adds_bos and bos_id is not None else []
        pre, suf, mid = (self._roles[role] for role in _REQUIRED_ROLES)
        return [*start, pre, *prefix_ids, suf, *suffix_ids, mid]

    def fit(
        self, prefix_parts: Sequence[str], suffix: str, snippets: Sequence[Snippet], max_tokens: int
    ) -> FittedPrompt:
        """Returns the prompt for an editor, cut to `max_tokens` if the markers alone fit in that.

        Snippets go first, starting with the earliest. Then goes the text furthest from the cursor.
        Each of the `prefix_parts` is tokenized by itself.
        """
        project_header = self._header("fim_rep", _PROJECT_NAME)
        file_header = self._header("fim_sep", _CURRENT_FILE_NAME)
        fixed_tokens = len(project_header) + len(file_header) + len(self.frame([], []))
        room = max(max_tokens - fixed_tokens, 0)

        max_chars = (room + 1) * _MAX_CHARS_PER_TOKEN
        is_truncated = any(len(text) > max_chars for text in (*prefix_parts, suffix))
        prefix_ids = [token for part in prefix_parts for token in self.encode(part[-max_chars:])]
        suffix_ids = self.encode(suffix[:max_chars])
        if len(prefix_ids) + len(suffix_ids) > room:
            is_truncated = True
            prefix_room = max(int(room * _PREFIX_SHARE), room - len(suffix_ids))
            prefix_ids = prefix_ids[max(len(prefix_ids) - prefix_room, 0) :]
            suffix_ids = suffix_ids[: room - len(prefix_ids)]

        snippet_ids = self._latest_snippets(snippets, room - len(prefix_ids) - len(suffix_ids))
        token_ids = project_header
        for ids in snippet_ids:
            token_ids += ids
        token_ids += file_header + self.frame(prefix_ids, suffix_ids)
        return FittedPrompt(token_ids, is_truncated or len(snippet_ids) < len(snippets))

    def _latest_snippets(self, snippets: Sequence[Snippet], room: int) -> list[list[int]]:
        """Returns the tokens of as many of the last snippets as fit whole, in their order."""
        kept = []
        for filename, text in reversed(snippets):
            if len(filename) + len(text) > room * _MAX_CHARS_PER_TOKEN:
                break
            header = self._header("fim_sep", filename) or self.encode(_SEPARATOR_WITHOUT_TOKEN)
            token_ids = header + self.encode(text)
            room -= len(token_ids)
            if room < 0:
                break
            kept.append(token_ids)
        return kept[::-1]

    def _header(self, role: str, name: str) -> list[int]:
        """Returns a marker and a line with the name, or nothing if the model lacks the marker."""
        if role not in self._roles:
            return []
        return [self._roles[role], *self.encode(f"{name}\n")]
