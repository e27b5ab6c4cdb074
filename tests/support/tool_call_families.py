"""Small templates in the manner of the families whose calls are not JSON objects, and how each writes calls."""

import json

_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
_EACH_ARGUMENT = "{% for key, value in call.function.arguments.items() %}"
_VALUE = "{{ value if value is string else value | tojson }}"


def _turns(call, calls=("", "")):
    return _TOOLS + (
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }}\n{{ m.content }}"
        f"{{% if m.tool_calls %}}{calls[0]}{{% for call in m.tool_calls %}}{call}{{% endfor %}}{calls[1]}{{% endif %}}"
        "<|im_end|>{% endfor %}<|im_start|>assistant"
    )


QWEN = (
    _turns(
        "{{ '\n' if not loop.first }}<tool_call>\n<function={{ call.function.name }}>\n"
        f"{_EACH_ARGUMENT}<parameter={{{{ key }}}}>\n{_VALUE}\n</parameter>\n{{% endfor %}}</function>\n</tool_call>"
    )
    + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}"
)
GLM_4_5 = (
    _turns(
        "{{ '\n' if not loop.first }}<tool_call>{{ call.function.name }}\n"
        f"{_EACH_ARGUMENT}<arg_key>{{{{ key }}}}</arg_key>\n<arg_value>{_VALUE}</arg_value>\n{{% endfor %}}</tool_call>"
    )
    + "{{ '\n<think></think>' if enable_thinking is false }}"
)
GLM_4_7 = (
    _turns(
        "<tool_call>{{ call.function.name }}"
        f"{_EACH_ARGUMENT}<arg_key>{{{{ key }}}}</arg_key><arg_value>{_VALUE}</arg_value>{{% endfor %}}</tool_call>"
    )
    + "{{ '</think>' if enable_thinking is false else '<think>' }}"
)
KIMI = "{% set seen = [] %}{{ seen.append(1) or '' }}{# may write <think> #}" + _turns(
    "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
    "{{ call.function.arguments | tojson }}<|tool_call_end|>",
    ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
)
# DeepSeek's never list what may be called, and take arguments only as a string.
_DEEPSEEK = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}"
    "{{ '<｜tool▁calls▁begin｜><｜tool▁sep｜>FENCE' + call.function.arguments }}{% endfor %}<|im_end|>{% endfor %}"
)
DEEPSEEK_V3 = _DEEPSEEK.replace("FENCE", "```json")
DEEPSEEK_V3_1 = _DEEPSEEK + "{{ '<think>' if thinking is defined and thinking else '</think>' }}"
HARMONY = (
    "<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}"
    "{% for tool in tools or [] %}{{ '\n' + tool.function.name + ': ' + tool.function.description }}{% endfor %}<|end|>"
    "{% set last = namespace() %}{% for m in messages %}"
    "{% if m.tool_calls %}{% set last.call = m.tool_calls[0].function %}"
    "{% if m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ last.call.name }}<|channel|>commentary json<|message|>"
    "{{ last.call.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ 'functions.' + last.call.name if m.role == 'tool' else m.role }}"
    "<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"
)

_THINK, _CALL = ("<think>", "</think>"), ("<tool_call>", "</tool_call>")
_GLM = (*_THINK, *_CALL, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_SEEK = tuple(
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
_KIMI = tuple(
    f"<|tool_{name}|>"
    for name in (
        "calls_section_begin",
        "calls_section_end",
        "call_begin",
        "call_argument_begin",
        "call_end",
    )
)
HARMONY_TOKENS = tuple(
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "return", "call")
)
NEWER = {  # a template, its control tokens and its user-defined ones
    "qwen": (QWEN, (), (*_THINK, *_CALL)),
    "glm-4.5": (GLM_4_5, (), _GLM),
    "glm-4.7": (GLM_4_7, (), _GLM),
    "glm-hidden": (GLM_4_5, _GLM, ()),
    "deepseek-v3": (DEEPSEEK_V3, _SEEK, ()),
    "deepseek-v3.1": (DEEPSEEK_V3_1, _SEEK, _THINK),
    "kimi": (KIMI, (*_KIMI, *_THINK), ()),
    "harmony": (HARMONY, HARMONY_TOKENS, ()),
}


def written(family, calls):
    """The calls as the family's models write them. Harmony's make only one."""

    def tagged(arguments, form):
        values = (value if isinstance(value, str) else _json(value) for value in arguments.values())
        return "".join(map(form.format, arguments, values))

    def each(form, between="", argument=""):
        texts = (
            tagged(arguments, argument) if argument else _json(arguments) for _, arguments in calls
        )
        return between.join(form.format(calls[n][0], text, n) for n, text in enumerate(texts))

    match family:
        case "qwen":
            call = "<tool_call>\n<function={}>\n{}</function>\n</tool_call>"
            return each(call, "\n", "<parameter={}>\n{}\n</parameter>\n")
        case "glm-4.5" | "glm-hidden":
            return each(
                "<tool_call>{}\n{}</tool_call>",
                "\n",
                "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n",
            )
        case "glm-4.7":
            return each(
                "<tool_call>{}{}</tool_call>", "", "<arg_key>{}</arg_key><arg_value>{}</arg_value>"
            )
        case "deepseek-v3":
            call = (
                "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{}\n```json\n{}\n```<｜tool▁call▁end｜>"
            )
            return _SEEK[0] + each(call, "\n") + _SEEK[1]
        case "deepseek-v3.1":
            return (
                _SEEK[0]
                + each("<｜tool▁call▁begin｜>{}<｜tool▁sep｜>{}<｜tool▁call▁end｜>")
                + _SEEK[1]
            )
        case "kimi":
            call = "<|tool_call_begin|>functions.{0}:{2}<|tool_call_argument_begin|>{1}<|tool_call_end|>"
            return _KIMI[0] + each(call) + _KIMI[1]
    return each("<|channel|>commentary to=functions.{} <|constrain|>json<|message|>{}")


def _json(value):
    return json.dumps(value, ensure_ascii=False)
