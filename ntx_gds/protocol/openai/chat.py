"""The choices of a chat request."""

from ntx_gds.chat.format import ChatFormat
from ntx_gds.chat.harmony import MARKERS
from ntx_gds.chat.template import ChatTemplate
from ntx_gds.protocol.answer_grammar import AnswerGrammars
from ntx_gds.protocol.chat_prompt import ChatPrompter
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.choices import ChatChoice
from ntx_gds.protocol.openai.logprobs import Logprobs
from ntx_gds.protocol.openai.request import ChatRequest
from ntx_gds.protocol.prompts import Prompts
from ntx_gds.protocol.readers import reader_for
from ntx_gds.protocol.tools.formats import END_MARKER
from ntx_gds.protocol.tools.tool_choice import tool_config_for
from ntx_gds.sampling.grammar import Grammars
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.tokenizer.tokenizer import Tokenizer


class Chat:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, prompts: Prompts) -> None:
        self._chat_format = ChatFormat(template, tokenizer)
        self._prompter, self._prompts = ChatPrompter(self._chat_format), prompts
        self._tokenizer = self._chat_format.tokenizer
        # Headers are read by their tokens, so a grammar must not let text pass for them.
        self._grammars = AnswerGrammars(
            Grammars(self._tokenizer.hiding(MARKERS if template.channels else ()))
        )
        texts = "".join([*self._prompter.style.texts, END_MARKER]) if self._prompter.style else ""
        self._tool_tokenizer = self._tokenizer.showing(
            each for each in tokenizer.specials.control if each in texts
        )

    def choices(self, request: ChatRequest) -> list[ChatChoice]:
        if request.top_logprobs and not request.logprobs:
            raise RequestError(
                "top_logprobs needs logprobs. Set logprobs to true.", param="top_logprobs"
            )
        tools = tool_config_for(request, self._prompter.style)
        text = self._prompter.prompt(request)
        prompt, tokenizer = (
            self._prompts.chat(text),
            self._tool_tokenizer if tools else self._tokenizer,
        )
        new_constraint = self._grammars.prepare(
            self._prompter.reasoning_after(text), request.answer_schema(), tools
        )
        most = request.max_completion_tokens or request.max_tokens

        def choice(index: int) -> ChatChoice:
            generation = GenerationRequest(
                prompt,
                tokenizer,
                request.sampling(index),
                self._prompts.context,
                most,
                request.stops(),
                top_logprobs=request.top_logprobs,
                constraint=new_constraint(),
                stream=self._chat_format.stream(calls=tools is not None),
            )
            logprobs = Logprobs(generation, tokenizer) if request.logprobs else None
            return ChatChoice(
                index, generation, logprobs, reader_for(self._chat_format.splitter(prompt), tools)
            )

        return [choice(index) for index in range(request.n)]
