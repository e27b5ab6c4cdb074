"""This package is the HTTP server. Only it needs the extra `serve`.

The asyncio event loop owns the connections, and the engine thread owns the model. A completion
request passes through these modules:

    connections.py      accepts its connection, and sets a deadline for its headers
    app.py              routes it, once access.py has let it in
    completion.py       reads its body, and watches for a disconnect
    service.py          has parsing.py parse it in a thread, and submits it to the engine thread
    dispatcher.py       collects its output between passes, through request_handle.py
    response_writer.py  sends that output, as SSE events or as one JSON body
"""
