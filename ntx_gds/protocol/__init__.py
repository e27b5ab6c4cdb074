"""This package turns OpenAI API requests into generations, and their output into responses.

It knows nothing of HTTP, so the server and batch jobs share it. Here a `request` is the API's
request. A `generation` is the engine's `GenerationRequest`, of which each choice has one.

Start at openai/responder.py for the way in, and at openai/response.py for the way out.
"""
