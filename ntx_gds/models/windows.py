"""Reads which of a model's layers have a sliding window."""

from ntx_gds.models.metadata import MAX_CONTEXT, MAX_LAYERS, Metadata

# This keys the KV of an architecture whose window an earlier release passed over.
WINDOW_KV_TAG = "sliding window"

_PATTERN_KEY = "attention.sliding_window_pattern"


def read_windows(metadata: Metadata, *, default_period: int = 1) -> list[int]:
    """Returns each layer's sliding window, which is 0 where attention is global.

    The file's pattern either marks each layer that has a window, or is a period whose last layer
    has none. So with the default period of 1, a file that has no pattern has no window. Many
    configurations state a window that they do not use.
    """
    n_layer = metadata.size("block_count", MAX_LAYERS)
    window = metadata.count("attention.sliding_window", MAX_CONTEXT)
    if metadata.is_list(_PATTERN_KEY):
        marks = metadata.layer_sizes(_PATTERN_KEY, n_layer, maximum=1, minimum=0)
        return [window if is_sliding else 0 for is_sliding in marks]
    period = metadata.size(_PATTERN_KEY, MAX_LAYERS, default=default_period)
    return [window if (index + 1) % period else 0 for index in range(n_layer)]
