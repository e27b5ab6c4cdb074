"""This module packs reasoning into `encrypted_content`, which is all that some clients send back.

The text is encoded and not encrypted, since the same item shows it in the clear.
"""

import base64

_PREFIX = "ntx1."


def pack_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(token: str) -> str:
    """Returns the text, which is empty if the token is damaged or came from another server."""
    if not token.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(token.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
