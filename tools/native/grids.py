"""Generates the headers that hold the codebooks (ggml's grids) of the weight types."""


def grid_headers() -> dict[str, str]:
    """Returns the text of each header, by the name that includes it, such as `grids/iq2_s.h`."""
    return {}
