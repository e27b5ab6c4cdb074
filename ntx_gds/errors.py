"""These errors reach the user as a message, without a traceback."""


class NtxError(Exception):
    """Reports a problem that the user can act on. The message names the cause and the remedy."""


class NoCudaError(NtxError):
    """Reports that there is no driver, no GPU, or none of the packages to use them."""
