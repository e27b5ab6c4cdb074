"""How each family of models writes tool calls. The parsers, the grammars and earlier calls all follow these."""

from dataclasses import astuple, dataclass, replace

from ntx_gds.chat.harmony import FUNCTIONS
from ntx_gds.chat.template import ChatTemplate


@dataclass(frozen=True)
class Tags:
    """What surrounds each argument, where they are not one JSON object."""

    before_key: str
    after_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """An answer's calls are: marker, before, a call, (between, a call)..., after.

    A call is: opening, before_name, its name, after_name, its arguments, closing.
    """

    markers: tuple[str, ...]  # the first is the proper one
    before: str = ""
    between: str | None = ""  # None where a turn holds one call
    after: str = ""
    opening: str = ""
    before_name: str = ""
    after_name: str = ""
    closing: str = ""
    tags: Tags | None = None
    numbered: bool = False  # the name is followed by ":" and a count of the conversation's calls
    bare: bool = False  # an answer may also start with a call, without a marker

    @property
    def in_json(self) -> bool:
        """Whether a call, with its name, is one JSON object."""
        return self.opening == "{"

    @property
    def texts(self) -> tuple[str, ...]:
        """All that a model writes around names and arguments."""
        lists = (*self.markers, self.before, self.between or "", self.after)
        call = (self.opening, self.before_name, self.after_name, self.closing)
        return (*lists, *call, *(astuple(self.tags) if self.tags else ()))


_OBJECT = ToolCallFormat(
    markers=(), opening="{", before_name='"name": "', after_name='", "arguments": ', closing="}"
)
END_MARKER = "</tool_call>"

HERMES = replace(
    _OBJECT,
    markers=("<tool_call>",),
    before="\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
)
LLAMA = replace(
    _OBJECT, markers=("<|python_tag|>",), between=None, after_name='", "parameters": ', bare=True
)
GRANITE = replace(
    _OBJECT,
    markers=("<|tool_call|>", "<tool_call>"),
    before="[",
    between=", ",
    after="]",
    bare=True,
)
QWEN_XML = replace(
    HERMES,
    opening="<function=",
    before_name="",
    after_name=">\n",
    closing="</function>",
    tags=Tags("<parameter=", ">", "\n", "\n</parameter>\n"),
)
GLM_4_5 = ToolCallFormat(
    markers=("<tool_call>",),
    between="</tool_call>\n<tool_call>",
    after="</tool_call>",
    after_name="\n",
    tags=Tags("<arg_key>", "</arg_key>", "\n<arg_value>", "</arg_value>\n"),
)
GLM_4_7 = ToolCallFormat(
    markers=("<tool_call>",),
    between="</tool_call><tool_call>",
    after="</tool_call>",
    tags=Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
DEEPSEEK_V3_1 = ToolCallFormat(
    markers=("<｜tool▁calls▁begin｜>",),
    after="<｜tool▁calls▁end｜>",
    opening="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    closing="<｜tool▁call▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    between="\n",
    before_name="function<｜tool▁sep｜>",
    after_name="\n```json\n",
    closing="\n```<｜tool▁call▁end｜>",
)
KIMI = ToolCallFormat(
    markers=("<|tool_calls_section_begin|>",),
    after="<|tool_calls_section_end|>",
    opening="<|tool_call_begin|>",
    before_name="functions.",
    numbered=True,
    after_name="<|tool_call_argument_begin|>",
    closing="<|tool_call_end|>",
)
HARMONY = ToolCallFormat(markers=(), between=None)  # a call is a message; see format/channels.py

DEEPSEEK = (DEEPSEEK_V3, DEEPSEEK_V3_1)
KNOWN = "Qwen/Hermes, Qwen XML, Llama 3, Granite, Harmony, GLM, DeepSeek or Kimi"
# The first whose signs are all in a template is its style.
_SIGNS: tuple[tuple[ToolCallFormat | None, tuple[str, ...]], ...] = (
    (DEEPSEEK_V3, ("<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>", "```json")),
    (DEEPSEEK_V3_1, ("<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>")),
    (KIMI, ("tools", "<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>")),
    (QWEN_XML, ("tools", "<tool_call>", "<function=", "<parameter=")),
    (GLM_4_7, ("tools", "<tool_call>", "</arg_key><arg_value>")),
    (GLM_4_5, ("tools", "<tool_call>", "<arg_key>", "<arg_value>")),
    *((None, (other_form,)) for other_form in ("<function=", "<arg_key>", "<invoke")),
    (GRANITE, ("tools", "<|tool_call|>", "<|start_of_role|>")),
    (HERMES, ("tools", "<tool_call>")),
    (LLAMA, ("tools", "<|start_header_id|>", "ipython")),
)


def detect_format(template: ChatTemplate) -> ToolCallFormat | None:
    """None if the template knows no tools, or asks for calls in a form that is not known."""
    source = template.source
    if template.channels:
        return HARMONY if "tools" in source and FUNCTIONS in source else None
    return next((style for style, signs in _SIGNS if all(sign in source for sign in signs)), None)
