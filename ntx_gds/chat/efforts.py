"""This module translates a reasoning effort into the variables that a chat template reads.

Each family has its own scale. Qwen3.8's template refuses `high`, and GLM-5.3's takes `medium` for
`max`. So a level that a template does not know is replaced by the nearest one that it does.
"""

import re
from functools import cached_property
from typing import Any

from ntx_gds.chat.reasoning import REASONING_VARIABLES
from ntx_gds.chat.template import ChatTemplate, TemplateError
from ntx_gds.errors import NtxError

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_LEVELS = ["low", "medium", "high"]
_LEVEL_VARIABLE = "reasoning_effort"  # The other variables only turn reasoning on or off.
_QUESTION = {"role": "user", "content": "Hi"}


class Efforts:
    """Knows which efforts one template takes. Its first use may block, to probe the template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._switches = [
            name
            for name, pattern in REASONING_VARIABLES.items()
            if re.search(pattern, template.source)
        ]

    def variables(self, effort: str | None, option: str = "reasoning_effort") -> dict[str, Any]:
        """Translates an effort that a user has chosen for this model, or refuses it.

        `option` is the user's name for the setting, which an error quotes.
        """
        if effort is None:
            return {}
        is_foreign = self._template.uses_harmony and effort not in _HARMONY_LEVELS
        if is_foreign or effort in self._replacements:
            *others, last = self._named_levels
            choices = f"{', '.join(others)} or {last}" if others else last
            raise _unsupported_effort(option, effort, f"Use {choices}.")
        if not self._switches and (effort != "none" or self._template.has_reasoning):
            raise _unsupported_effort(option, effort, "Remove it.")
        return self._set_switches(effort)

    def nearest_variables(self, effort: str | None) -> dict[str, Any]:
        """Translates an effort as well as the template allows, since agents send one to any model.

        The effort `auto` turns reasoning on, and leaves its level to the template.
        """
        if effort is None:
            return {}
        nearest = self._replacements.get(effort, effort)
        if self._template.uses_harmony and effort != "auto":
            return self.variables(nearest)
        return self._set_switches(nearest)

    @property
    def can_turn_off(self) -> bool:
        """Tells whether a variable keeps the model from reasoning."""
        return bool(self._switches) and "none" not in self._replacements

    @cached_property
    def _named_levels(self) -> list[str]:
        """Lists the levels that the template's source names, from the lowest."""
        if self._template.uses_harmony:
            return _HARMONY_LEVELS
        if _LEVEL_VARIABLE not in self._switches:
            return []
        return [level for level in _LEVELS if self._names(level) and self._prompt(level)]

    @cached_property
    def _replacements(self) -> dict[str, str]:
        """Maps each effort that the template would refuse or mistake to the next level above."""
        named = self._named_levels
        if not named:
            return {}
        unnamed = [level for level in _LEVELS if level not in named]
        has_off_switch = self._switches != [_LEVEL_VARIABLE] or self._names("none")
        if self._template.uses_harmony or not has_off_switch:
            unnamed.append("none")

        replacements = {}
        for effort in filter(self._is_mistaken, unnamed):
            higher = [level for level in named if _rank(level) > _rank(effort)]
            replacements[effort] = higher[0] if higher else named[-1]
        return replacements

    def _is_mistaken(self, effort: str) -> bool:
        """Tells whether the template does the wrong thing with an effort that it does not name."""
        if self._template.uses_harmony:
            return True
        prompt = self._prompt(effort)
        if not prompt or prompt in map(self._prompt, self._named_levels):
            return True
        # DeepSeek V4 names only its high levels, and its default is right for those below them.
        gets_default = prompt == self._prompt("auto")
        return gets_default and _rank(effort) > _rank(self._named_levels[0])

    def _names(self, effort: str) -> bool:
        return bool(re.search(f"""['"]{effort}['"]""", self._template.source))

    def _prompt(self, effort: str) -> str:
        """Returns a prompt at this effort, which is empty if the template refuses it."""
        try:
            return self._template.render([_QUESTION], None, self._set_switches(effort))
        except TemplateError:
            return ""

    def _set_switches(self, effort: str) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        for name in self._switches:
            if name != _LEVEL_VARIABLE:
                variables[name] = effort != "none"
            elif effort != "auto":
                variables[name] = effort
        return variables


def _rank(effort: str) -> int:
    return -1 if effort == "none" else _LEVELS.index(effort)


def _unsupported_effort(option: str, effort: str, remedy: str) -> NtxError:
    return NtxError(
        f"{option} {effort!r:.40} is not supported by this model's chat template. {remedy}"
    )
