"""The server's limits and timers, which docs/serve.md states."""

MAX_BODY_BYTES = 8 << 20
MAX_QUEUED = 256  # requests in the server beyond --max-seqs
MAX_UNSENT_BYTES = (
    256 << 10
)  # past this, a stream's chunks are not made until its client catches up
STALL_S = 60.0  # for a body that stops arriving, and for a client that stops reading
KEEP_ALIVE_S = 5.0
HOLD_STATUS_S = 30.0  # under the minute after which proxies commonly give up
HAND_OVER_S = 0.025  # passes quicker than this share a hand-over to the event loop
