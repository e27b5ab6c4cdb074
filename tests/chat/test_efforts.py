"""These tests check that each effort becomes a level that the template knows."""

from pathlib import Path

import pytest

from ntx_gds.chat.efforts import Efforts
from ntx_gds.chat.template import ChatTemplate
from ntx_gds.errors import NtxError
from tests.support.vocabularies import load, write_bpe

EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# Like Qwen3.8's, this refuses the levels that it does not know.
REFUSING = (
    "{% if enable_thinking is not false %}{% set level = reasoning_effort | default('xhigh') %}"
    "{{ level if level in ['low', 'medium', 'xhigh'] else raise_exception('no') }}{% endif %}"
)
# Like GLM-5.3's, this takes them for its highest, and always reasons.
ALWAYS = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}<think>"
# Like DeepSeek V4's, this names only the levels above its default.
HIGH_ONLY = "{{ reasoning_effort if enable_thinking and reasoning_effort in ['high', 'max'] }}"
ANY = "{{ reasoning_effort | default('medium') }}"


@pytest.fixture
def efforts_of(tmp_path):
    tokenizer = load(write_bpe(tmp_path / "v.gguf"))
    return lambda source: Efforts(ChatTemplate(Path("t"), tokenizer, "{{ messages }}" + source))


@pytest.mark.parametrize(
    ("source", "levels", "can_turn_off"),
    [
        (REFUSING, "none low low medium xhigh xhigh xhigh", True),
        (ALWAYS, "low low low high high max max", False),
        (HIGH_ONLY, "none minimal low medium high max max", True),
        (ANY, " ".join(EFFORTS), True),
    ],
    ids=["refusing", "always", "high only", "any"],
)
def test_a_request_gets_the_nearest_level(efforts_of, source, levels, can_turn_off):
    efforts = efforts_of(source)
    nearest = [efforts.nearest_variables(effort)["reasoning_effort"] for effort in EFFORTS]
    assert nearest == levels.split()
    assert efforts.can_turn_off == can_turn_off
    assert "reasoning_effort" not in efforts.nearest_variables("auto")


def test_an_option_must_name_a_level_of_the_template(efforts_of):
    efforts = efforts_of(ALWAYS)
    assert efforts.variables("high") == {"reasoning_effort": "high"}
    for effort in ("none", "medium"):
        with pytest.raises(NtxError, match="Use low, high or max"):
            efforts.variables(effort)
