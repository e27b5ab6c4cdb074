"""These tests check that a request's sampling fields, or else the defaults, reach the sampler."""

import math

import pytest

from ntx_gds.protocol.defaults import RequestDefaults
from ntx_gds.protocol.request import ChatRequest, Message
from ntx_gds.protocol.responder import CHAT_URL, COMPLETIONS_URL, MESSAGES_URL, RESPONSES_URL
from ntx_gds.protocol.validation.lacking_samplers import LackingSamplers
from ntx_gds.report import Reporter
from ntx_gds.sampling.sampler_config import DEFAULT_SAMPLERS, SamplerConfig
from tests.support.chat_models import user

SETTINGS = {
    "temperature": 0.1,
    "top_k": 2,
    "top_p": 0.3,
    "min_p": 0.4,
    "top_n_sigma": 0.5,
    "typical_p": 0.6,
    "xtc_probability": 0.7,
    "xtc_threshold": 0.2,
    "min_keep": 3,
    "repeat_penalty": 1.1,
    "repeat_last_n": -1,
    "presence_penalty": 1.2,
    "frequency_penalty": 1.3,
    "dry_multiplier": 1.4,
    "dry_base": 1.5,
    "dry_allowed_length": 4,
    "dry_penalty_last_n": 50,
    "dry_sequence_breakers": ("\n", "ab"),
    "samplers": ("dry", "temperature", "top_k"),
    "seed": 6,
}

# Role-play front ends send every server's spelling of every setting, most of them neutral.
FRONT_END_FIELDS = {
    **dict.fromkeys(["max_tokens", "max_new_tokens", "n_predict", "num_predict"], 30),
    **dict.fromkeys(["rep_pen", "repeat_penalty", "repetition_penalty"], 1.1),
    **dict.fromkeys(["typical", "typical_p", "tfs", "guidance_scale", "smoothing_curve"], 1),
    **dict.fromkeys(["top_k", "top_a", "skew", "nsigma", "top_n_sigma", "smoothing_factor"], 0),
    **dict.fromkeys(["mirostat", "mirostat_mode", "min_tokens", "min_keep", "repeat_last_n"], 0),
    **dict.fromkeys(["grammar", "negative_prompt", "custom_token_bans"], ""),
    **dict.fromkeys(["ignore_eos", "ban_eos_token"], False),
    **dict.fromkeys(["add_bos_token", "skip_special_tokens", "cache_prompt"], True),
    "logit_bias": [],
    "mirostat_tau": 5,
    "adaptive_target": -0.01,
    "dry_multiplier": 0,
    "dry_penalty_last_n": 0,
    "dry_sequence_breakers": '["\\n", ":"]',
    "samplers": [*DEFAULT_SAMPLERS, "adaptive_p"],
}


class Warnings(Reporter):
    def __init__(self):
        self.messages = []

    def warn(self, message):
        self.messages.append(message)


def config_of(response):
    return response.generations[0].sampler._config


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        ({"repetition_penalty": 1.2}, {"repeat_penalty": 1.2}),
        ({"repetition_penalty": 1.2, "repeat_penalty": 1.3}, {"repeat_penalty": 1.3}),
        ({"typ_p": 0.5}, {"typical_p": 0.5}),
        ({"top_k": 5.0, "seed": 7.0, "temperature": 1}, {"top_k": 5, "seed": 7, "temperature": 1}),
        ({"seed": -1, "dry_base": 0, "logit_bias": []}, {}),
        ({"samplers": "tk"}, {"samplers": ("temperature", "top_k")}),
        ({"samplers": ["top-p", "tfs_z", "temp"]}, {"samplers": ("top_p", "temperature")}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": ((5, 1.5), (6, -math.inf))}),
        ({"logit_bias": {"xyx": -2, "121": 1}}, {"logit_bias": ((120, -4), (121, -1))}),
        ({"logit_bias": [["7", 1]]}, {"logit_bias": ((ord("7"), 1),)}),
    ],
)
def test_other_spellings(plain, body, settings):
    assert config_of(plain.accept(**body)) == SamplerConfig(**settings)


@pytest.mark.parametrize(
    ("body", "max_tokens"),
    [
        ({}, 9),
        ({"max_tokens": 5.0}, 5),
        ({"max_tokens": -1}, 9),
        ({"n_predict": 4, "max_tokens": 5}, 4),
        ({"n_predict": -1, "max_tokens": 5}, 5),
        ({"max_new_tokens": 20}, 20),
    ],
)
def test_the_limit_s_spellings_win_over_the_default(plain, body, max_tokens):
    defaults = RequestDefaults(max_tokens=9)
    response = plain.responder.accept(COMPLETIONS_URL, {"prompt": "a", **body}, defaults)
    assert response.generations[0].remaining_tokens == max_tokens


@pytest.mark.parametrize(
    ("url", "body"),
    [
        (CHAT_URL, {"messages": user()}),
        (COMPLETIONS_URL, {"prompt": "a"}),
        (RESPONSES_URL, {"input": "a"}),
        (MESSAGES_URL, {"messages": user()}),
    ],
)
def test_every_field_works_in_every_api(plain, url, body):
    response = plain.responder.accept(url, body)
    assert config_of(response) == SamplerConfig()
    assert not response.generations[0].is_structured

    response = plain.responder.accept(url, body | SETTINGS | {"json_schema": {}})
    assert config_of(response) == SamplerConfig(**SETTINGS)
    assert response.generations[0].is_structured


def test_a_request_wins_field_by_field_even_with_our_own_default(plain):
    defaults = RequestDefaults(sampling={"top_k": 1, "top_p": 0.5, "min_p": 0.2})
    body = {"prompt": "a", "top_k": 40, "top_p": None}
    response = plain.responder.accept(COMPLETIONS_URL, body, defaults)
    assert config_of(response) == SamplerConfig(top_p=0.5, min_p=0.2)


def test_a_request_s_reasoning_wins_however_it_and_the_defaults_are_spelled():
    def fill(defaults, **fields):
        filled = defaults.fill_chat(ChatRequest(messages=[Message(role="user")], **fields))
        return filled.reasoning_effort, filled.template_variables

    by_variable = RequestDefaults(template_variables={"enable_thinking": False, "mood": "dry"})
    assert fill(by_variable) == (None, {"enable_thinking": False, "mood": "dry"})
    assert fill(by_variable, reasoning_effort="high") == ("high", {"mood": "dry"})
    by_effort = RequestDefaults(reasoning_effort="none")
    assert fill(by_effort) == ("none", {})
    thinks = {"enable_thinking": True}
    assert fill(by_effort, template_variables=thinks) == (None, thinks)


def test_what_a_front_end_sends_is_accepted_and_asks_for_nothing_that_we_lack(plain):
    response = plain.accept(prompt="a", **FRONT_END_FIELDS)
    assert response.generations[0].remaining_tokens == 30
    assert config_of(response).active_samplers() == ("top_p", "min_p", "temperature")

    warnings = Warnings()
    LackingSamplers(warnings).report(FRONT_END_FIELDS)
    assert not warnings.messages


def test_a_lacking_sampler_is_named_once_and_clients_cannot_fill_the_log():
    warnings = Warnings()
    lacking = LackingSamplers(warnings)
    for _ in range(3):
        lacking.report({"mirostat": 2, "tfs_z": 0.9, "top_a": 0, "samplers": ["top_k", "\x1b[2J"]})
    mirostat, tail_free, unknown = warnings.messages
    assert "mirostat" in mirostat
    assert "tfs_z" in tail_free
    assert r"'\x1b[2J'" in unknown

    for number in range(200):
        lacking.report({"samplers": [f"sampler {number}"]})
    assert len(warnings.messages) == 64
