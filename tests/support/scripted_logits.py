"""This runs inside a server, and replaces its model's logits so that they spell queued answers.

The passes still run, and fill the KV cache. scripted_server.py is the test's side of it.

    answers/N.json  An answer that waits for a request. The lowest number goes first.
    turns.jsonl     A line for each request that has sampled a token.
"""

import json
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.tokenizer.tokenizer import load_tokenizer

# The scripted token wins at any usual temperature and penalty, but a `logit_bias` can ban it.
_SCRIPTED_LOGIT = 60.0


class _Scripts:
    """Gives each request the next queued answer, and the logits that spell it."""

    def __init__(self, folder, model):
        self._folder = folder
        self._model = model
        self._script_of = WeakKeyDictionary()

    def next_logits(self, request):
        if request not in self._script_of:
            self._script_of[request] = self._start_turn(request)
        script = self._script_of[request]
        position = min(len(request.output_ids), len(script) - 1)
        logits = np.zeros(self._tokenizer.vocab_size, np.float32)
        logits[script[position]] = _SCRIPTED_LOGIT
        return TopLogits(np.arange(len(logits)), logits, logsumexp=_SCRIPTED_LOGIT)

    @cached_property
    def _tokenizer(self):
        tokenizer = load_tokenizer(open_gguf(self._model))
        return tokenizer.with_visible_tokens(tokenizer.vocabulary.special_ids)

    def _start_turn(self, request):
        """Logs a request's turn. Returns the tokens of its answer, with the end of the turn."""
        prompt_ids = request.token_ids[: request.prompt_tokens]
        prompt = b"".join(map(self._tokenizer.piece, prompt_ids)).decode(errors="replace")
        answer = self._take_answer(prompt)
        answer_ids = self._tokenizer.encode(answer, add_bos=False)
        turn = {
            "prompt": prompt,
            "prompt_ids": prompt_ids,
            "cached_tokens": request.cached_tokens,
            "answer": answer,
            "answer_ids": answer_ids,
        }
        with (self._folder / "turns.jsonl").open("a") as log:
            log.write(json.dumps(turn) + "\n")
        return [*answer_ids, self._tokenizer.vocabulary.roles["eos"]]

    def _take_answer(self, prompt):
        for path in sorted((self._folder / "answers").glob("*.json")):
            answer = json.loads(path.read_text())
            if answer["when"] in prompt:
                path.unlink()
                return answer["text"]
        return ""


def install(folder, model):
    """Makes every request of this process sample from the scripted logits."""
    scripts = _Scripts(folder, model)
    real_sample = GenerationRequest.sample

    def scripted_sample(request, top_logits, index=None):
        # `index` was chosen from the real logits, so it is dropped with them.
        return real_sample(request, scripts.next_logits(request))

    GenerationRequest.sample = scripted_sample
