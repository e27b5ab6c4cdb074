"""The error that users see."""


class NtxError(Exception):
    """A problem that the user can act on. The message names the cause and the remedy."""
