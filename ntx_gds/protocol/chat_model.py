"""This module starts the answers to a neutral chat request."""

from ntx_gds.chat.format import ChatFormat
from ntx_gds.chat.harmony import MARKERS
from ntx_gds.chat.template import ChatTemplate
from ntx_gds.protocol.answers.chat_answer import ChatAnswer
from ntx_gds.protocol.answers.generations import make_generations
from ntx_gds.protocol.answers.grammar import AnswerGrammars
from ntx_gds.protocol.prompt.continuation import continued_part
from ntx_gds.protocol.prompt.encoder import PromptEncoder
from ntx_gds.protocol.prompt.renderer import ChatRenderer
from ntx_gds.protocol.request import ChatRequest
from ntx_gds.protocol.tools.formats import END_MARKER
from ntx_gds.protocol.tools.lenient_tools import LenientTools
from ntx_gds.protocol.tools.tool_choice import make_tool_config
from ntx_gds.sampling.grammar import GrammarCompiler
from ntx_gds.tokenizer.tokenizer import Tokenizer


class ChatModel:
    """Turns chat requests into answers, with one chat template."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template = template
        self._chat_format = ChatFormat(template, tokenizer)
        self.renderer = ChatRenderer(self._chat_format)
        self._tokenizer = self._chat_format.tokenizer

        # Harmony's headers are found by their tokens, so a grammar must not let text pass for them.
        hidden_markers = MARKERS if template.uses_harmony else ()
        compiler = GrammarCompiler(self._tokenizer.with_hidden_tokens(hidden_markers))
        self._grammars = AnswerGrammars(compiler, template.reasoning_tags)
        self._lenient_tools = LenientTools(compiler)

        # The tool-call parsers work on text, so the format's control tokens must be decoded too.
        tool_format = self.renderer.tool_format
        delimiters = ""
        if tool_format:
            delimiters = "".join(tool_format.delimiters) + END_MARKER
        shown_tokens = [text for text in tokenizer.specials.control if text in delimiters]
        self._tool_tokenizer = self._tokenizer.with_visible_tokens(shown_tokens)

    def start(self, request: ChatRequest, encoder: PromptEncoder) -> list[ChatAnswer]:
        """Returns the request's `n` answers. Blocks while it renders, tokenizes and compiles."""
        tools = make_tool_config(request, self.renderer.tool_format)
        if tools:
            tools = self._lenient_tools.loosen(tools)
        prompt = self.renderer.render(request)
        prompt_ids = encoder.encode_chat(prompt)
        continued = continued_part(request)
        reasoning = self.renderer.reasoning_mode(prompt, continued)
        matcher = self._grammars.compile(reasoning, request.options, tools)
        tokenizer = self._tool_tokenizer if tools else self._tokenizer
        may_call = tools is not None
        is_structured = matcher is not None and not matcher.allows_free_text
        stream = self._chat_format.stream(
            prompt_ids, calls=may_call, continued=continued, is_structured=is_structured
        )
        budget = self._chat_format.reasoning_budget(
            request.reasoning_budget, request.reasoning_effort, calls=may_call
        )

        answers = []
        for generation in make_generations(
            prompt_ids, request.options, tokenizer, encoder.limit, matcher, stream, budget
        ):
            splitter = self._chat_format.splitter(prompt_ids, continued)
            answers.append(ChatAnswer(generation, tokenizer, splitter, tools, matcher))
        return answers
