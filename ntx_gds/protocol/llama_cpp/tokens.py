"""This module holds the adapters for /tokenize, /detokenize and /apply-template."""

from typing import Annotated

from pydantic import AliasChoices, Field

from ntx_gds.protocol.defaults import RequestDefaults
from ntx_gds.protocol.endpoint import Endpoint
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.formatting.token_text import spell, spell_text
from ntx_gds.protocol.openai.chat_request import ChatBody
from ntx_gds.protocol.request import AnswerOptions, Json
from ntx_gds.protocol.response import ReadyResponse
from ntx_gds.protocol.validation.fields import Fields, Items
from ntx_gds.tokenizer.context_limit import ContextLimit, PromptTooLongError
from ntx_gds.tokenizer.special_tokens import BREAK
from ntx_gds.yield_points import yield_point

MAX_TOKENS = 1 << 20


class _TokenizeBody(Fields):
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _DetokenizeBody(Fields):
    tokens: Annotated[Items[int], Field(max_length=MAX_TOKENS)]


class TokenizeEndpoint(Endpoint):
    """Returns the token ids of a text, which may be longer than the context."""

    def accept(self, body: object, defaults: RequestDefaults) -> ReadyResponse:
        fields = _TokenizeBody.parse(body)
        token_ids = self._encode(fields)
        if not fields.with_pieces:
            return ReadyResponse({"tokens": token_ids})
        described = {token: self._describe(token) for token in set(token_ids)}
        return ReadyResponse({"tokens": [described[token] for token in token_ids]})

    def _encode(self, fields: _TokenizeBody) -> list[int]:
        tokenizer = self._model.tokenizer
        limit = ContextLimit(MAX_TOKENS + 1)
        try:
            if fields.add_special:
                return tokenizer.encode_prompt(
                    fields.content, parse_special=fields.parse_special, limit=limit
                )
            return tokenizer.encode(
                fields.content, add_bos=False, parse_special=fields.parse_special, limit=limit
            )
        except PromptTooLongError:
            message = f"The text has more than {MAX_TOKENS:,} tokens. Send it in parts."
            raise RequestError(message, param="content") from None

    def _describe(self, token: int) -> Json:
        """A piece that is only part of a character is given as a list of bytes."""
        yield_point()
        piece = spell(self._model.tokenizer, token)
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(piece)}


class DetokenizeEndpoint(Endpoint):
    """Returns the text of some token ids, control tokens included."""

    def accept(self, body: object, defaults: RequestDefaults) -> ReadyResponse:
        token_ids = _DetokenizeBody.parse(body).tokens
        self._model.encoder(AnswerOptions()).check_token_ids(set(token_ids), "tokens")
        return ReadyResponse({"content": spell_text(self._model.tokenizer, token_ids)})


class ApplyTemplateEndpoint(Endpoint):
    """Returns the prompt that a chat request would get, as text."""

    def accept(self, body: object, defaults: RequestDefaults) -> ReadyResponse:
        request = defaults.fill_chat(ChatBody.parse(body).to_request())
        prompt = self._model.render_chat(request)
        return ReadyResponse({"prompt": prompt.replace(BREAK, "")})
