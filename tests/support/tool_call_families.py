"""These small templates imitate the families of the newer tool-call formats.

`write_calls` writes calls as each family's models do, independently of the formats under test.
"""

import json
from typing import NamedTuple


class Family(NamedTuple):
    """Holds a family's chat template, its control tokens and its user-defined tokens."""

    template: str
    control: tuple[str, ...] = ()
    user_defined: tuple[str, ...] = ()


_FOR_EACH_ARGUMENT = "{% for key, value in call.function.arguments.items() %}"
_VALUE = "{{ value if value is string else value | tojson }}"


def _chatml_template(call, before_calls="", after_calls=""):
    """Returns a ChatML template that writes each tool call with the Jinja in `call`."""
    parts = [
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}",
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }}\n{{ m.content }}",
        "{% if m.tool_calls %}" + before_calls,
        "{% for call in m.tool_calls %}" + call + "{% endfor %}",
        after_calls + "{% endif %}",
        "<|im_end|>{% endfor %}<|im_start|>assistant",
    ]
    return "".join(parts)


_QWEN_CALL = (
    "{{ '\n' if not loop.first }}<tool_call>\n<function={{ call.function.name }}>\n"
    + _FOR_EACH_ARGUMENT
    + "<parameter={{ key }}>\n"
    + _VALUE
    + "\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
QWEN = (
    _chatml_template(_QWEN_CALL)
    + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}"
)
_GLM_4_5_CALL = (
    "{{ '\n' if not loop.first }}<tool_call>{{ call.function.name }}\n"
    + _FOR_EACH_ARGUMENT
    + "<arg_key>{{ key }}</arg_key>\n<arg_value>"
    + _VALUE
    + "</arg_value>\n{% endfor %}</tool_call>"
)
GLM_4_5 = _chatml_template(_GLM_4_5_CALL) + "{{ '\n<think></think>' if enable_thinking is false }}"
_GLM_4_7_CALL = (
    "<tool_call>{{ call.function.name }}"
    + _FOR_EACH_ARGUMENT
    + "<arg_key>{{ key }}</arg_key><arg_value>"
    + _VALUE
    + "</arg_value>{% endfor %}</tool_call>"
)
GLM_4_7 = (
    _chatml_template(_GLM_4_7_CALL) + "{{ '</think>' if enable_thinking is false else '<think>' }}"
)
KIMI = "{% set seen = [] %}{{ seen.append(1) or '' }}{# may write <think> #}" + _chatml_template(
    "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
    "{{ call.function.arguments | tojson }}<|tool_call_end|>",
    before_calls="<|tool_calls_section_begin|>",
    after_calls="<|tool_calls_section_end|>",
)
# DeepSeek's templates never list the tools, and take arguments only as a string.
_DEEPSEEK = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}"
    "{{ '<｜tool▁calls▁begin｜><｜tool▁sep｜>FENCE' + call.function.arguments }}"
    "{% endfor %}<|im_end|>{% endfor %}"
)
DEEPSEEK_V3 = _DEEPSEEK.replace("FENCE", "```json")
DEEPSEEK_V3_1 = _DEEPSEEK + "{{ '<think>' if thinking is defined and thinking else '</think>' }}"
MISTRAL_NEMO = _chatml_template(
    '{{ \', \' if not loop.first }}{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}',
    before_calls="[TOOL_CALLS][",
    after_calls="]",
)
MISTRAL_SMALL = _chatml_template(
    "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}"
    "[ARGS]{{ call.function.arguments | tojson }}"
)
DEVSTRAL = _chatml_template(
    "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
)
MINIMAX = (
    _chatml_template(
        '<invoke name="{{ call.function.name }}">\n'
        + _FOR_EACH_ARGUMENT
        + '<parameter name="{{ key }}">'
        + _VALUE
        + "</parameter>\n{% endfor %}</invoke>\n",
        before_calls="<minimax:tool_call>\n",
        after_calls="</minimax:tool_call>",
    )
    + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}"
)
DSML = (
    _chatml_template(
        '<｜DSML｜invoke name="{{ call.function.name }}">\n'
        + _FOR_EACH_ARGUMENT
        + '<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
        + _VALUE
        + "</｜DSML｜parameter>\n{% endfor %}</｜DSML｜invoke>\n",
        before_calls="<｜DSML｜tool_calls>\n",
        after_calls="</｜DSML｜tool_calls>",
    )
    + "{{ '<think>' if thinking is defined and thinking else '</think>' }}"
)
# Like the published ones, this writes a turn's text after its results, and then opens no turn.
GEMMA_4 = (
    "{% macro write(value) %}"
    '{% if value is string %}<|"|>{{ value }}<|"|>'
    "{% elif value is mapping %}{{ '{' }}{% for key, item in value.items() %}"
    "{{ ',' if not loop.first }}{{ key }}:{{ write(item) }}{% endfor %}}"
    "{% else %}{{ value | tojson | replace(' ', '') }}{% endif %}"
    "{% endmacro %}"
    "{% if tools %}<|turn>system\n{{ tools | tojson }}<turn|>\n{% endif %}"
    "{% for m in messages %}"
    "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}{{ '\n' }}"
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content + '\\n<channel|>' }}"
    "{% endif %}{% for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}"
    "{{ write(call.function.arguments) }}<tool_call|>"
    "{% endfor %}{% for result in m.tool_responses %}"
    "<|tool_response>{{ result.name }}:{{ result.response }}<tool_response|>{% endfor %}"
    "{{ m.content }}{{ '<turn|>\n' if m.content or not m.tool_responses }}{% endfor %}"
    "{% if not messages[-1].tool_responses %}<|turn>model\n"
    "{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}{% endif %}"
)
MINISTRAL = "{# may write [THINK] and [/THINK] #}" + DEVSTRAL
HARMONY = (
    "<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}"
    "{% for tool in tools or [] %}"
    "{{ '\n' + tool.function.name + ': ' + tool.function.description }}{% endfor %}<|end|>"
    "{% set last = namespace() %}{% for m in messages %}"
    "{% if m.tool_calls %}{% set last.call = m.tool_calls[0].function %}"
    "{% if m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
    "{% if m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ last.call.name }}<|channel|>commentary json<|message|>"
    "{{ last.call.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ 'functions.' + last.call.name if m.role == 'tool' else m.role }}"
    "<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"
)

_THINK_TOKENS = ("<think>", "</think>")
_QWEN_TOKENS = (*_THINK_TOKENS, "<tool_call>", "</tool_call>")
_GLM_TOKENS = (*_QWEN_TOKENS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_DEEPSEEK_TOKENS = (
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
)
_KIMI_TOKENS = (
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    *_THINK_TOKENS,
)
_MISTRAL_TOKENS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
_MINIMAX_TOKENS = (*_THINK_TOKENS, "<minimax:tool_call>", "</minimax:tool_call>")
_GEMMA_4_TOKENS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
HARMONY_TOKENS = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
)
NEWER = {
    "qwen": Family(QWEN, user_defined=_QWEN_TOKENS),
    "glm-4.5": Family(GLM_4_5, user_defined=_GLM_TOKENS),
    "glm-4.7": Family(GLM_4_7, user_defined=_GLM_TOKENS),
    "glm-hidden": Family(GLM_4_5, control=_GLM_TOKENS),
    "deepseek-v3": Family(DEEPSEEK_V3, control=_DEEPSEEK_TOKENS),
    "deepseek-v3.1": Family(DEEPSEEK_V3_1, control=_DEEPSEEK_TOKENS, user_defined=_THINK_TOKENS),
    "kimi": Family(KIMI, control=_KIMI_TOKENS),
    "mistral-nemo": Family(MISTRAL_NEMO, control=_MISTRAL_TOKENS[:1]),
    "mistral-small": Family(MISTRAL_SMALL, control=_MISTRAL_TOKENS),
    "devstral": Family(DEVSTRAL, control=_MISTRAL_TOKENS),
    "ministral": Family(MINISTRAL, control=(*_MISTRAL_TOKENS, "[THINK]", "[/THINK]")),
    "minimax": Family(MINIMAX, user_defined=_MINIMAX_TOKENS),
    "dsml": Family(DSML, control=("｜DSML｜",), user_defined=_THINK_TOKENS),
    "gemma-4": Family(GEMMA_4, control=("<|turn>", "<turn|>"), user_defined=_GEMMA_4_TOKENS),
    "harmony": Family(HARMONY, control=HARMONY_TOKENS),
}


class _CallSyntax(NamedTuple):
    """Holds format strings. Without `argument`, the arguments are one JSON object."""

    call: str
    argument: str = ""
    separator: str = ""
    section: str = "{calls}"


_GLM_4_5_SYNTAX = _CallSyntax(
    call="<tool_call>{name}\n{arguments}</tool_call>",
    argument="<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
    separator="\n",
)
_DEEPSEEK_SECTION = "<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"
_JSON_CALL = '{{"name": "{name}", "arguments": {arguments}}}'
_SYNTAX = {
    "hermes": _CallSyntax(call=f"<tool_call>\n{_JSON_CALL}\n</tool_call>", separator="\n"),
    "llama": _CallSyntax(
        call=_JSON_CALL.replace('"arguments"', '"parameters"'),
        separator="; ",
        section="<|python_tag|>{calls}",
    ),
    "granite": _CallSyntax(call=_JSON_CALL, separator=", ", section="<|tool_call|>[{calls}]"),
    "harmony": _CallSyntax(
        call="<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}",
        separator="<|end|><|start|>assistant",
    ),
    "qwen": _CallSyntax(
        call="<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
        argument="<parameter={key}>\n{value}\n</parameter>\n",
        separator="\n",
    ),
    "glm-4.5": _GLM_4_5_SYNTAX,
    "glm-hidden": _GLM_4_5_SYNTAX,
    "glm-4.7": _CallSyntax(
        call="<tool_call>{name}{arguments}</tool_call>",
        argument="<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
    ),
    "deepseek-v3": _CallSyntax(
        call=(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n"
            "```json\n{arguments}\n```<｜tool▁call▁end｜>"
        ),
        separator="\n",
        section=_DEEPSEEK_SECTION,
    ),
    "deepseek-v3.1": _CallSyntax(
        call="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
        section=_DEEPSEEK_SECTION,
    ),
    "kimi": _CallSyntax(
        call=(
            "<|tool_call_begin|>functions.{name}:{index}"
            "<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
        ),
        section="<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>",
    ),
    "mistral-nemo": _CallSyntax(
        call='{{"name": "{name}", "arguments": {arguments}, "id": "{index:09}"}}',
        separator=", ",
        section="[TOOL_CALLS][{calls}]",
    ),
    "mistral-small": _CallSyntax(call="[TOOL_CALLS]{name}[CALL_ID]{index:09}[ARGS]{arguments}"),
    "devstral": _CallSyntax(call="[TOOL_CALLS]{name}[ARGS]{arguments}"),
    "minimax": _CallSyntax(
        call='<invoke name="{name}">\n{arguments}</invoke>\n',
        argument='<parameter name="{key}">{value}</parameter>\n',
        section="<minimax:tool_call>\n{calls}</minimax:tool_call>",
    ),
    "dsml": _CallSyntax(
        call='<｜DSML｜invoke name="{name}">\n{arguments}</｜DSML｜invoke>\n',
        argument=(
            '<｜DSML｜parameter name="{key}" string="{is_string}">{value}</｜DSML｜parameter>\n'
        ),
        section="<｜DSML｜tool_calls>\n{calls}</｜DSML｜tool_calls>",
    ),
    "gemma-4": _CallSyntax(call="<|tool_call>call:{name}{arguments}<tool_call|>"),
}
_SYNTAX["ministral"] = _SYNTAX["devstral"]


def write_calls(family, calls):
    """Writes pairs of a name and arguments as a family's models do."""
    syntax = _SYNTAX[family]
    texts = []
    for index, (name, arguments) in enumerate(calls):
        if family == "gemma-4":
            arguments_text = write_gemma_value(arguments)
        else:
            arguments_text = _write_arguments(syntax, arguments)
        texts.append(syntax.call.format(name=name, arguments=arguments_text, index=index))
    return syntax.section.format(calls=syntax.separator.join(texts))


def _write_arguments(syntax, arguments):
    if not syntax.argument:
        return json.dumps(arguments, ensure_ascii=False)
    text = ""
    for key, value in arguments.items():
        value_text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        is_string = json.dumps(isinstance(value, str))
        text += syntax.argument.format(key=key, value=value_text, is_string=is_string)
    return text


def write_gemma_value(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, list):
        return "[" + ",".join(map(write_gemma_value, value)) + "]"
    if isinstance(value, dict):
        members = [f"{key}:{write_gemma_value(item)}" for key, item in value.items()]
        return "{" + ",".join(members) + "}"
    return json.dumps(value)
