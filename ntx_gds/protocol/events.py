"""The neutral event stream tells how a chat answer grows, in the terms of no particular API.

An answer is a list of parts, which never overlap. Each part starts, grows and ends:

    PartStarted(reasoning)  PartGrew(reasoning, "Hm.")  PartEnded(reasoning)
    PartStarted(call)       PartGrew(call, '{"city"')   PartGrew(call, ': "Oslo"}')  PartEnded(call)

Adapters build a stream from the events and a whole response from the parts, so the two agree.
"""

import secrets
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

_PART_ID_BYTES = 12

PartKind = Literal["reasoning", "text", "call"]

# This says why an answer ended. The last four endings cut it short.
Ending = Literal[
    "end_of_turn",
    "tool_calls",
    "stop_string",
    "max_tokens",
    "context",
    "cut_by_stop_string",  # A stop string fell inside a tool call or inside constrained output.
    "malformed_call",  # The last call is beyond repair, and the text after its fault is dropped.
]


@dataclass(eq=False)
class Part:
    """Holds a run of reasoning, a run of text, or one tool call.

    Attributes:
        name: This names the function of a call.
        text: This is all of the part's text so far, which for a call is its arguments. It may be
            ahead of the event that an adapter is handling.
        is_whole: Read it once the part has ended. A whole call's arguments are a JSON object. A
            call that is not whole was cut off or is beyond repair. It is the answer's last part,
            its arguments do not parse, and no response may let a client run it.
        id: An adapter puts its API's prefix before these random digits.
    """

    kind: PartKind
    name: str = ""
    text: str = ""
    is_whole: bool = True
    id: str = field(default_factory=partial(secrets.token_hex, _PART_ID_BYTES))


@dataclass(frozen=True)
class PartStarted:
    """Opens a part. Its text follows in events of its own."""

    part: Part


@dataclass(frozen=True)
class PartGrew:
    """Adds text, which is never empty, to the open part."""

    part: Part
    text: str


@dataclass(frozen=True)
class PartEnded:
    """Closes the open part."""

    part: Part


Event = PartStarted | PartGrew | PartEnded
