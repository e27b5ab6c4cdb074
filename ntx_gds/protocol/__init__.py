"""This package turns API requests into generations, and their output into responses.

It knows nothing of HTTP, so the server and batch jobs share it. Here a `request` is the API's
request. A `generation` is the engine's `GenerationRequest`, of which each answer has one.

    body --adapter--> ChatRequest --ServedModel--> ChatAnswer --events--> adapter --> response

Start at responder.py, which lists the routes. request.py and events.py are the neutral types, and
an adapter implements the classes of endpoint.py and response.py. chat_model.py has the steps from a
chat request to its answers.

The adapters are the only folders here that know an API's shapes:

    openai/       Chat Completions and Completions
    responses/    OpenAI's Responses API
    anthropic/    Anthropic's Messages API
    llama_cpp/    the routes that only llama-server has

They share these, in the order of a request's way:

    validation/   untrusted JSON, and the fields that several APIs have
    prompt/       from a neutral request, through the chat template, to token ids
    answers/      grammars and generations, and from generated text to parts
    tools/        the formats of tool calls, their grammars and their parsers
    formatting/   server-sent events, timings and the text of single tokens
"""
