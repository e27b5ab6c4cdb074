"""This package turns API requests into generations, and their output into responses.

It knows nothing of HTTP, so the server and batch jobs share it. Here a `request` is the API's
request. A `generation` is the engine's `GenerationRequest`, of which each answer has one.

Each API has a folder with its adapter, and nothing outside those folders knows an API's shapes:

    body --adapter--> ChatRequest --ServedModel--> ChatAnswer --events--> adapter --> response

Start at responder.py, which lists the routes. request.py and events.py are the neutral types.
"""
