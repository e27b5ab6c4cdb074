"""A tool-call format says how one family of models writes its tool calls.

The parsers, the grammars and the rendering of past calls all follow these descriptions. There are
three shapes, shown here with a call of `weather`:

- The whole call is one JSON object (Hermes, Llama, Granite, Nemo). json_calls.py parses it.

      <tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>

- The name comes first, and then the arguments, either as one object (DeepSeek V3, Kimi, Mistral,
  Gemma 4) or each between tags (Qwen XML, GLM, MiniMax, DSML). call_parser.py parses both.

      <tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>

- The call is a Harmony message (gpt-oss). harmony_calls.py parses it.

      <|channel|>commentary to=functions.weather<|message|>{"city": "Oslo"}
"""

from dataclasses import astuple, dataclass, replace

from ntx_gds.chat.harmony import FUNCTIONS
from ntx_gds.chat.template import ChatTemplate


@dataclass(frozen=True, kw_only=True)
class ArgumentTags:
    """Holds the text around each argument, in a format whose arguments are not one JSON object."""

    before_key: str
    after_key: str
    before_value: str
    after_value: str
    # In some formats, one of these follows `after_key`, to say whether the value is raw text.
    string_flag: str = ""
    json_flag: str = ""

    @property
    def ends_on_own_line(self) -> bool:
        """Tells whether the format breaks the line before a value's end tag."""
        return self.after_value.startswith("\n")

    @property
    def element_start(self) -> str:
        """Gives the start of an XML element that the end tag would close, such as `<parameter`."""
        return self.after_value.strip().replace("/", "").removesuffix(">")


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """Holds the fixed text of a format. The calls of one answer are laid out like this:

    calls = marker before_calls call (between_calls call)* after_calls
    call  = call_start before_name NAME after_name ARGUMENTS call_end
    """

    markers: tuple[str, ...]  # The first is the proper one. Models sometimes write the others.
    before_calls: str = ""
    between_calls: str | None = ""  # None means that a turn holds only one call.
    after_calls: str = ""
    call_start: str = ""
    before_name: str = ""
    after_name: str = ""
    call_end: str = ""
    tags: ArgumentTags | None = None  # None means that the arguments are one JSON object.
    numbered: bool = False  # The name is followed by ":" and a count of the conversation's calls.
    # The model also writes an id for the call, after this text. The id follows the name, or the
    # arguments if the whole call is JSON.
    before_id: str = ""
    marker_optional: bool = False  # An answer may also start with a call that has no marker.
    has_gemma_syntax: bool = False  # The object of arguments is not JSON (see gemma_values.py).
    # XML in a value may well have the value's end tag, and no line break tells the two apart.
    has_common_end_tag: bool = False

    @property
    def is_json(self) -> bool:
        """Tells whether a call, with its name, is one JSON object."""
        return self.call_start == "{"

    @property
    def tags_after_value(self) -> list[str]:
        """Lists the tags that a model may mean to write after the end tag of a value."""
        before_key = self.tags.before_key if self.tags else ""
        return [before_key, self.call_end, self.call_start, self.after_calls.strip()]

    @property
    def delimiters(self) -> list[str]:
        """Lists every text that a model writes around names and arguments."""
        texts = list(self.markers)
        texts += [self.before_calls, self.between_calls or "", self.after_calls]
        texts += [self.call_start, self.before_name, self.before_id, self.after_name, self.call_end]
        if self.tags:
            texts += astuple(self.tags)
        return texts


# Every format skips this after a call, whether or not it is among the format's delimiters.
END_MARKER = "</tool_call>"

_JSON_OBJECT = ToolCallFormat(
    markers=(),
    call_start="{",
    before_name='"name": "',
    after_name='", "arguments": ',
    call_end="}",
)
HERMES = replace(
    _JSON_OBJECT,
    markers=("<tool_call>",),
    before_calls="\n",
    between_calls="\n</tool_call>\n<tool_call>\n",
    after_calls="\n</tool_call>",
)
LLAMA = replace(
    _JSON_OBJECT,
    markers=("<|python_tag|>",),
    between_calls=None,
    after_name='", "parameters": ',
    marker_optional=True,
)
GRANITE = replace(
    _JSON_OBJECT,
    markers=("<|tool_call|>", "<tool_call>"),
    before_calls="[",
    between_calls=", ",
    after_calls="]",
    marker_optional=True,
)
QWEN_XML = replace(
    HERMES,
    call_start="<function=",
    before_name="",
    after_name=">\n",
    call_end="</function>",
    tags=ArgumentTags(
        before_key="<parameter=",
        after_key=">",
        before_value="\n",
        after_value="\n</parameter>\n",
    ),
)
GLM_4_5 = ToolCallFormat(
    markers=("<tool_call>",),
    between_calls="</tool_call>\n<tool_call>",
    after_calls="</tool_call>",
    after_name="\n",
    tags=ArgumentTags(
        before_key="<arg_key>",
        after_key="</arg_key>",
        before_value="\n<arg_value>",
        after_value="</arg_value>\n",
    ),
)
GLM_4_7 = ToolCallFormat(
    markers=("<tool_call>",),
    between_calls="</tool_call><tool_call>",
    after_calls="</tool_call>",
    tags=ArgumentTags(
        before_key="<arg_key>",
        after_key="</arg_key>",
        before_value="<arg_value>",
        after_value="</arg_value>",
    ),
)
DEEPSEEK_V3_1 = ToolCallFormat(
    markers=("<｜tool▁calls▁begin｜>",),
    after_calls="<｜tool▁calls▁end｜>",
    call_start="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    call_end="<｜tool▁call▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    between_calls="\n",
    before_name="function<｜tool▁sep｜>",
    after_name="\n```json\n",
    call_end="\n```<｜tool▁call▁end｜>",
)
KIMI = ToolCallFormat(
    markers=("<|tool_calls_section_begin|>",),
    after_calls="<|tool_calls_section_end|>",
    call_start="<|tool_call_begin|>",
    before_name="functions.",
    numbered=True,
    after_name="<|tool_call_argument_begin|>",
    call_end="<|tool_call_end|>",
)
MISTRAL_NEMO = replace(
    _JSON_OBJECT,
    markers=("[TOOL_CALLS]",),
    before_calls="[",
    between_calls=", ",
    after_calls="]",
    before_id=', "id": ',
)
DEVSTRAL = ToolCallFormat(
    markers=("[TOOL_CALLS]",),
    between_calls="[TOOL_CALLS]",
    after_name="[ARGS]",
)
MISTRAL_SMALL = replace(DEVSTRAL, before_id="[CALL_ID]")
MINIMAX = ToolCallFormat(
    markers=("<minimax:tool_call>",),
    before_calls="\n",
    between_calls="\n",
    after_calls="\n</minimax:tool_call>",
    call_start="<invoke name=",
    before_name='"',
    after_name='">\n',
    call_end="</invoke>",
    has_common_end_tag=True,
    tags=ArgumentTags(
        before_key='<parameter name="',
        after_key='">',
        before_value="",
        after_value="</parameter>\n",
    ),
)
DSML_V3_2 = replace(
    MINIMAX,
    markers=("<｜DSML｜function_calls>",),
    after_calls="\n</｜DSML｜function_calls>",
    call_start="<｜DSML｜invoke name=",
    call_end="</｜DSML｜invoke>",
    has_common_end_tag=False,
    tags=ArgumentTags(
        before_key='<｜DSML｜parameter name="',
        after_key='"',
        string_flag=' string="true"',
        json_flag=' string="false"',
        before_value=">",
        after_value="</｜DSML｜parameter>\n",
    ),
)
DSML_V4 = replace(
    DSML_V3_2, markers=("<｜DSML｜tool_calls>",), after_calls="\n</｜DSML｜tool_calls>"
)
GEMMA_4 = ToolCallFormat(
    markers=("<|tool_call>",),
    between_calls="<tool_call|><|tool_call>",
    after_calls="<tool_call|>",
    call_start="call:",
    has_gemma_syntax=True,
)
GEMMA_DELIMITER = '<|"|>'  # This stands on both sides of a string.
HARMONY = ToolCallFormat(markers=(), between_calls=None)

DEEPSEEK_FORMATS = (DEEPSEEK_V3, DEEPSEEK_V3_1)
KNOWN_FORMAT_NAMES = (
    "Qwen/Hermes, Qwen XML, Llama 3, Granite, Mistral, Harmony, GLM, DeepSeek, Kimi, MiniMax-M2 "
    "or Gemma 4"
)

# A template has the format of the first row whose texts all occur in its source.
_SIGNATURES: list[tuple[ToolCallFormat | None, tuple[str, ...]]] = [
    (DSML_V3_2, ("tools", "｜DSML｜", "function_calls>", "invoke name=")),
    (DSML_V4, ("tools", "｜DSML｜", "tool_calls>", "invoke name=")),
    (MINIMAX, ("tools", "<minimax:tool_call>", "<invoke name=", "<parameter name=")),
    (GEMMA_4, ("tools", "<|tool_call>call:", GEMMA_DELIMITER)),
    (DEEPSEEK_V3, ("<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>", "```json")),
    (DEEPSEEK_V3_1, ("<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>")),
    (KIMI, ("tools", "<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>")),
    (MISTRAL_SMALL, ("tools", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")),
    (DEVSTRAL, ("tools", "[TOOL_CALLS]", "[ARGS]")),
    (MISTRAL_NEMO, ("tools", "[TOOL_CALLS]")),
    (QWEN_XML, ("tools", "<tool_call>", "<function=", "<parameter=")),
    (GLM_4_7, ("tools", "<tool_call>", "</arg_key><arg_value>")),
    (GLM_4_7, ("tools", "<tool_call>", '"</arg_key>" -}}', '{{- "<arg_value>"')),
    (GLM_4_5, ("tools", "<tool_call>", "<arg_key>", "<arg_value>")),
    # These rows keep an unknown tagged format from passing for one of the JSON formats below.
    (None, ("<function=",)),
    (None, ("<arg_key>",)),
    (None, ("<invoke",)),
    (None, ("<tool_calls>[",)),
    (GRANITE, ("tools", "<|tool_call|>", "<|start_of_role|>")),
    (HERMES, ("tools", "<tool_call>")),
    # Some of SmolLM3's files have a template from which the tools were removed.
    (HERMES, ("<|im_start|>", "named SmolLM", "/no_think")),
    (LLAMA, ("tools", "<|start_header_id|>", "ipython")),
]


def detect_format(template: ChatTemplate) -> ToolCallFormat | None:
    """Returns a template's tool-call format, or None if it has no tools or an unknown format."""
    source = template.source
    if template.uses_harmony:
        has_tools = "tools" in source and FUNCTIONS in source
        return HARMONY if has_tools else None
    for tool_format, signature in _SIGNATURES:
        if all(text in source for text in signature):
            return tool_format
    return None
