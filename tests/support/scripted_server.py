"""This module runs a real `ntx-gds serve`, whose model says what a test tells it to.

    with closing(ScriptedServer(tmp_path, "qwen")) as server:
        call = write_calls("qwen", [("read", {"path": "a.txt"})])
        server.say("I should look.</think>" + call, "Easy.</think>It is red.")
        ...  # Send two requests, with `server.client`, or to `server.url` or `server.origin`.
        first, second = server.turns
        assert second.prompt.startswith(first.prompt + first.answer)

Only the logits are replaced. The template, engine, prefix cache, samplers, grammars and parsers are
the product's. So a grammar or a limit can keep the model from saying its text.
"""

import json
from itertools import count
from typing import NamedTuple

from tests.support.chat_models import FAMILIES, write_family
from tests.support.server import Server


class Turn(NamedTuple):
    """Holds what the model saw and was told to say. The texts show the special tokens."""

    prompt: str
    prompt_ids: list[int]
    cached_tokens: int
    answer: str
    answer_ids: list[int]


class ScriptedServer(Server):
    """Serves a scripted model, and is ready on return. It has all that `Server` has.

    `model` is a name in `chat_models.FAMILIES`, a `Family`, or the path of a GGUF file. A family's
    vocabulary has about one token for each byte. `arguments` go to `serve`.
    """

    def __init__(self, folder, model="hermes", *arguments, context=8192, **options):
        family = FAMILIES[model] if isinstance(model, str) else model
        if isinstance(family, tuple):
            metadata = {"llama.context_length": context}
            model = write_family(folder / "scripted.gguf", *family, metadata=metadata)
        (folder / "answers").mkdir()
        (folder / "turns.jsonl").touch()
        self._answer_numbers = count()
        super().__init__(folder, model, "-c", context, *arguments, **options)
        self.wait_until_ready()

    @property
    def turns(self):
        """Lists the requests that have sampled a token since the last `reset`, in order."""
        lines = (self.folder / "turns.jsonl").read_text().splitlines()
        return [Turn(**json.loads(line)) for line in lines]

    def say(self, *texts, when=""):
        """Queues the next answers. Each is the model's raw text, after which it ends its turn.

        With `when`, they are only for prompts that contain that text. A request that finds no
        answer in the queue gets an empty one.
        """
        for text in texts:
            path = self.folder / "answers" / f"{next(self._answer_numbers):06}.part"
            path.write_text(json.dumps({"text": text, "when": when}))
            path.rename(path.with_suffix(".json"))

    def reset(self):
        """Empties the queue and `turns`, so tests can share a server. The prefix cache stays."""
        for path in (self.folder / "answers").iterdir():
            path.unlink()
        (self.folder / "turns.jsonl").write_text("")
