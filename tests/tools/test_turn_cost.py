"""Tests tools.bench.turn_cost, with a short conversation and a small vocabulary."""

import json

import pytest

from tests.support.chat_models import FAMILIES
from tests.support.vocabularies import write_bpe
from tools.bench.turn_cost.__main__ import main
from tools.bench.turn_cost.agent import Conversation
from tools.bench.turn_cost.apis import APIS


def test_the_conversation_is_as_long_as_asked_and_does_not_repeat_itself():
    conversation = Conversation(100_000, count_tokens=lambda text: len(text) // 4)
    assert len(conversation.tools) == 30
    for api in APIS.values():
        assert len(json.dumps(api.make_body(conversation), ensure_ascii=False)) > 400_000
    reasoning = [round_.reasoning for round_ in conversation.rounds]
    results = [round_.result for round_ in conversation.rounds]
    assert len(set(reasoning)) == len(set(results)) == len(conversation.rounds) > 100


@pytest.mark.slow
def test_each_api_gets_a_row_for_the_same_growing_prompt(tmp_path, capsys):
    template = tmp_path / "template.jinja"
    template.write_text(FAMILIES["hermes"].template)
    vocabulary = write_bpe(tmp_path / "vocabulary.gguf")
    options = ["--template", str(template), "--tokens", "90000", "--turns", "1", "--calls", "one"]
    main([str(vocabulary), *options])

    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == list(APIS)
    [(prompt_tokens, new_tokens)] = {(row[2], row[3]) for row in rows}
    assert int(prompt_tokens.replace(",", "")) > 90_000 > 10 * int(new_tokens.replace(",", "")) > 0
