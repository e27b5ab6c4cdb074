"""These classes send requests in the shapes that real clients do, with texts of our own.

The routes, headers, fields, schema keywords and the way that an answer is sent back were recorded
from the versions in docs/clients.md. Every client here has the tools `read` and `edit`, but aider.
"""

import json
from typing import ClassVar, NamedTuple

from tests.support.server import JSON

KEY = "a-key"
_BEARER = {"authorization": f"Bearer {KEY}"}
_MAX_SAFE_INTEGER = 2**53 - 1  # zod gives every integer these bounds.
_STRING = {"type": "string"}
_EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
_PATCH_GRAMMAR = """
start: "BEGIN" LF row+ "END"
row: ("+" | "-") /(.*)/ LF -> changed_row
%import common.LF
"""


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict


class Reply(NamedTuple):
    text: str
    calls: list[Call]
    cached_tokens: int


def _closed_object(required, **properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": required} if required else schema


def _zod_object(required, **properties):
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | _closed_object(required, **properties)


_EDIT_KEYS = {"path": _STRING, "old": _STRING, "new": _STRING}
_FLAG = {"default": False, "type": "boolean"}
_PYDANTIC_SCHEMAS = {
    "read": _closed_object(["path"], path=_STRING),
    "edit": _closed_object(list(_EDIT_KEYS), **_EDIT_KEYS, everywhere=_FLAG),
}
_ZOD_SCHEMAS = {
    "read": _zod_object(
        ["path"],
        path=_STRING,
        first_line={"type": "integer", "minimum": -_MAX_SAFE_INTEGER, "maximum": _MAX_SAFE_INTEGER},
        lines={"type": "integer", "exclusiveMinimum": 0, "maximum": _MAX_SAFE_INTEGER},
    ),
    "edit": _zod_object(list(_EDIT_KEYS), **_EDIT_KEYS, everywhere=_FLAG),
    "post": _zod_object(
        ["url"],
        url={"type": "string", "format": "uri"},
        label={"type": "string", "allOf": [{"pattern": "^(?!-)[a-z-]+$"}, {"maxLength": 300}]},
        payload={"description": "This may have any type."},
    ),
}


def _function(name, schema, **fields):
    return {"name": name, "description": f"Runs {name}.", "parameters": schema, **fields}


def _pydantic_functions():
    """Returns pydantic-ai's tools. It marks a tool as strict if all its arguments are required."""
    return [
        _function(name, schema, strict=name == "read") for name, schema in _PYDANTIC_SCHEMAS.items()
    ]


def _compact(arguments):
    return json.dumps(json.loads(arguments), separators=(",", ":"))


def _text_block(text, **fields):
    return {"type": "text", "text": text, **fields}


class Client:
    """Holds one conversation. A subclass gives `path`, `body`, `_receive` and `add_result`."""

    headers = _BEARER

    def post(self, server):
        """Sends the conversation so far. Returns the status and the response's text."""
        return server.request("POST", self.path, json.dumps(self.body), JSON | self.headers)

    def ask(self, server):
        """Returns the next answer, and adds it to the conversation as this client would."""
        status, text = self.post(server)
        assert status == 200, text
        return self._receive(sse_events(text) if self.body["stream"] else json.loads(text))


def sse_events(text):
    """Returns the JSON of each event in a stream."""
    lines = text.split("\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


class _ChatClient(Client):
    path = "/v1/chat/completions"

    def add_result(self, call, text):
        self.body["messages"].append({"role": "tool", "tool_call_id": call.id, "content": text})

    def _receive(self, response):
        if self.body["stream"]:
            message = _join_deltas(response)
            usage = response[-1].get("usage")
        else:
            message = response["choices"][0]["message"]
            usage = response["usage"]
        calls = []
        for call in message.get("tool_calls", []):
            function = call["function"]
            function["arguments"] = _compact(function["arguments"])
            calls.append(Call(call["id"], function["name"], json.loads(function["arguments"])))
        self.body["messages"].append(message)
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"] if usage else 0
        return Reply(message["content"] or "", calls, cached_tokens)


def _join_deltas(chunks):
    message = {"role": "assistant", "content": "", "reasoning_content": ""}
    for delta in (choice["delta"] for chunk in chunks for choice in chunk["choices"]):
        for key in ("content", "reasoning_content"):
            message[key] += delta.get(key) or ""
        for piece in delta.get("tool_calls", []):
            index = piece.pop("index")
            if "id" in piece:
                message.setdefault("tool_calls", []).append(piece)
            else:
                function = message["tool_calls"][index]["function"]
                function["arguments"] += piece["function"]["arguments"]
    return message


class Opencode(_ChatClient):
    def __init__(self, task):
        functions = [_function(name, schema) for name, schema in _ZOD_SCHEMAS.items()]
        self.body = {
            "model": "local",
            "max_tokens": 8192,
            "messages": [
                {"role": "system", "content": "You work on code."},
                {"role": "user", "content": task},
            ],
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": "auto",
            "stream": True,
            "stream_options": {"include_usage": True},
        }


class Aider(_ChatClient):
    """Has no tools. It shows the files in turns that it makes up, and finds edits in the text."""

    def __init__(self, task):
        self.body = {
            "model": "local",
            "messages": [
                {"role": "system", "content": "Answer with each changed file, in full."},
                {"role": "user", "content": "notes.txt\n```\ncolour = red\n```\n"},
                {"role": "assistant", "content": "I have it."},
                {"role": "user", "content": task},
            ],
            "temperature": 0,
            "stream": True,
        }


class PydanticChat(_ChatClient):
    def __init__(self, task):
        self.body = {
            "model": "local",
            "stream": False,
            "messages": [
                {"role": "system", "content": "You work on code."},
                {"role": "user", "content": task},
            ],
            "tool_choice": "auto",
            "tools": [{"type": "function", "function": each} for each in _pydantic_functions()],
        }


class _ResponsesClient(Client):
    path = "/v1/responses"

    def add_result(self, call, text):
        result = {"type": "function_call_output", "call_id": call.id, "output": text}
        self.body["input"].append(result)

    def _receive(self, response):
        if self.body["stream"]:
            events = response
            items = [each["item"] for each in events if each["type"] == "response.output_item.done"]
            assert events[-1]["type"] == "response.completed"
            usage = events[-1]["response"]["usage"]
        else:
            items = response["output"]
            usage = response["usage"]
        text = ""
        calls = []
        for item in items:
            if item["type"] == "message":
                text += item["content"][0]["text"]
            elif item["type"] == "function_call":
                calls.append(Call(item["call_id"], item["name"], json.loads(item["arguments"])))
            elif item["type"] == "custom_tool_call":
                calls.append(Call(item["call_id"], item["name"], {"input": item["input"]}))
            self.body["input"].append(self._as_sent_back(item))
        return Reply(text, calls, usage["input_tokens_details"]["cached_tokens"])

    def _as_sent_back(self, item):
        if item["type"] == "reasoning":
            return {"encrypted_content": None} | item
        return item


def _input_message(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{len(texts[0])}", "role": role, "content": content}


class Codex(_ResponsesClient):
    """Sends what Codex does for a model's name that it does not know."""

    def __init__(self, task):
        self.body = {
            "model": "local",
            "stream": True,
            "input": [
                _input_message("developer", "You work on code."),
                _input_message("developer", "These are your skills.", "This is your sandbox."),
                _input_message("user", "<cwd>/project</cwd>"),
                _input_message("user", task),
            ],
            "tools": [
                self._tool("read", _PYDANTIC_SCHEMAS["read"]),
                self._tool("edit", _PYDANTIC_SCHEMAS["edit"]),
                self._namespace("tasks", self._tool("list_tasks", _closed_object([]))),
                {"type": "web_search", "external_web_access": False},
            ],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "reasoning": {"summary": "auto"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "thread-1",
            "client_metadata": {"thread_id": "thread-1", "turn_id": "turn-1"},
        }

    @staticmethod
    def _tool(name, schema):
        return {"type": "function"} | _function(name, schema, strict=False)

    @staticmethod
    def _namespace(name, *tools):
        return {"type": "namespace", "name": name, "description": "A group.", "tools": list(tools)}


class CodexWithPatches(Codex):
    """Sends what Codex does under the name of one of OpenAI's models: a custom tool, and more."""

    def __init__(self, task):
        super().__init__(task)
        self.body["tools"] += [
            {
                "type": "custom",
                "name": "patch",
                "description": "Applies a patch.",
                "format": {"type": "grammar", "syntax": "lark", "definition": _PATCH_GRAMMAR},
            },
            {
                "type": "tool_search",
                "execution": "client",
                "description": "Finds more tools.",
                "parameters": _closed_object(["query"], query=_STRING),
            },
        ]
        self.body["reasoning"] = {"effort": "medium"}
        self.body["text"] = {"verbosity": "low"}


class CodexWithToolItem(Codex):
    """Sends what Codex does under the newest names: the tools are the first item of the input."""

    def __init__(self, task):
        super().__init__(task)
        read, edit, tasks, _ = self.body.pop("tools")
        tools = [self._namespace("functions", read, edit), tasks]
        item = {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": tools}
        self.body["input"].insert(0, item)
        self.body["parallel_tool_calls"] = False
        self.body["reasoning"] = {"effort": "medium", "context": "all_turns"}


class PydanticResponses(_ResponsesClient):
    def __init__(self, task):
        self.body = {
            "model": "local",
            "stream": False,
            "input": [{"role": "user", "content": task}],
            "instructions": "You work on code.",
            "tool_choice": "auto",
            "tools": [{"type": "function"} | function for function in _pydantic_functions()],
        }

    def _as_sent_back(self, item):
        if item["type"] == "message":
            return {"role": "assistant", "content": item["content"][0]["text"]}
        if item["type"] == "function_call":
            call = {key: item[key] for key in ("type", "name", "call_id")}
            return call | {"arguments": _compact(item["arguments"])}
        return super()._as_sent_back(item)


class _MessagesClient(Client):
    def _receive(self, response):
        message = _join_blocks(response) if self.body["stream"] else response
        text = ""
        calls = []
        for block in message["content"]:
            if block["type"] == "text":
                text += block["text"]
            elif block["type"] == "tool_use":
                calls.append(Call(block["id"], block["name"], block["input"]))
            else:
                assert block["signature"]  # Without one, pydantic-ai makes it a user's message.
        self.body["messages"].append({"role": "assistant", "content": message["content"]})
        return Reply(text, calls, message["usage"]["cache_read_input_tokens"])


def _join_blocks(events):
    message = events[0]["message"]
    input_json = ""
    for event in events:
        if event["type"] == "content_block_start":
            message["content"].append(event["content_block"])
        elif event["type"] == "content_block_delta":
            delta = event["delta"]
            input_json += delta.get("partial_json", "")
            for key in delta.keys() & {"text", "thinking", "signature"}:
                block = message["content"][-1]
                block[key] = block.get(key, "") + delta[key]
        elif event["type"] == "content_block_stop" and input_json:
            message["content"][-1]["input"] = json.loads(input_json)
            input_json = ""
        elif event["type"] == "message_delta":
            message["usage"] |= event["usage"]
    assert events[-1]["type"] == "message_stop"
    return message


def _anthropic_tools(schemas):
    return [
        {"name": name, "description": f"Runs {name}.", "input_schema": schema}
        for name, schema in schemas.items()
    ]


class ClaudeCode(_MessagesClient):
    """`version` stands for the part of the first system block that differs between sessions."""

    path = "/v1/messages?beta=true"
    headers: ClassVar = {
        "x-api-key": KEY,
        "anthropic-version": "2023-06-01",
        "anthropic-beta": "interleaved-thinking-2025-05-14,context-management-2025-06-27",
    }

    def __init__(self, task, version="2.1.358.a01"):
        billing_line = f"x-anthropic-billing-header: cc_version={version}; cc_entrypoint=cli;"
        never_loaded = {
            "name": "later",
            "description": "Stands for the tools that a search can add.",
            "input_schema": {"type": "object", "properties": {}},
            "defer_loading": True,
        }
        self.body = {
            "model": "local",
            "messages": [
                {"role": "user", "content": [_text_block("The tree is clean."), _text_block(task)]},
                {"role": "system", "content": [_text_block("You are in /project.", **_EPHEMERAL)]},
            ],
            "system": [
                _text_block(billing_line),
                _text_block("You are an agent.", **_EPHEMERAL),
                _text_block("\nYou work on code.", **_EPHEMERAL),
            ],
            "tools": [*_anthropic_tools(_ZOD_SCHEMAS), never_loaded],
            "metadata": {"user_id": json.dumps({"session_id": version})},
            "max_tokens": 32000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "stream": True,
        }

    def add_result(self, call, content):
        # The cache's mark moves to the newest message, and a text that loses it becomes a string.
        messages = self.body["messages"]
        messages[1]["content"] = "You are in /project."
        result = {"tool_use_id": call.id, "type": "tool_result", "content": content}
        messages.append({"role": "user", "content": [result | _EPHEMERAL]})


class PydanticAnthropic(_MessagesClient):
    path = "/v1/messages"
    headers = _BEARER | {"anthropic-version": "2026-10-21"}

    def __init__(self, task):
        self.body = {
            "max_tokens": 16384,
            "messages": [{"role": "user", "content": [_text_block(task)]}],
            "model": "local",
            "stream": False,
            "system": [_text_block("Mind the notices."), _text_block("You work on code.")],
            "tool_choice": {"type": "auto"},
            "tools": _anthropic_tools(_PYDANTIC_SCHEMAS),
        }

    def add_result(self, call, text):
        result = {"tool_use_id": call.id, "type": "tool_result", "is_error": False}
        result["content"] = [_text_block(text)]
        self.body["messages"].append({"role": "user", "content": [result]})
