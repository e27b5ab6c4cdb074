"""The error that users see."""


class NtxError(Exception):
    """A problem that the user can act on. The message names the cause and the remedy."""


class NoCudaError(NtxError):
    """There is no driver, no GPU, or none of the packages to use them."""
