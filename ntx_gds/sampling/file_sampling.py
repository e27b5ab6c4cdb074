"""A model's file may recommend sampling settings, in its `general.sampling.*` keys.

They rank below a request's fields and a command's flags, and above our own defaults.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import Keys

from ntx_gds.errors import NtxError
from ntx_gds.report import Reporter
from ntx_gds.sampling.sampler_config import (
    DEFAULT_SAMPLERS,
    SamplerConfig,
    SamplingValues,
    flag_of,
    sampler_names,
)

_FIELD_BY_KEY = {
    Keys.General.SAMPLING_TEMP: "temperature",
    Keys.General.SAMPLING_TOP_K: "top_k",
    Keys.General.SAMPLING_TOP_P: "top_p",
    Keys.General.SAMPLING_MIN_P: "min_p",
    Keys.General.SAMPLING_PENALTY_REPEAT: "repeat_penalty",
    Keys.General.SAMPLING_PENALTY_LAST_N: "repeat_last_n",
    Keys.General.SAMPLING_XTC_PROBABILITY: "xtc_probability",
    Keys.General.SAMPLING_XTC_THRESHOLD: "xtc_threshold",
    Keys.General.SAMPLING_SEQUENCE: "samplers",
}
_WHOLE_FIELDS = ("top_k", "repeat_last_n")
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def read_file_sampling(
    metadata: Mapping[str, Any], given: SamplingValues, reporter: Reporter
) -> dict[str, Any]:
    """Returns the file's values for the fields that `given` lacks, and says which they are.

    A value that cannot be used gets a warning, and is passed over.
    """
    values = {}
    for key, field in _FIELD_BY_KEY.items():
        if key not in metadata or field in given:
            continue
        try:
            value = _parse(field, metadata[key], reporter)
            SamplerConfig(**{field: value})
        except NtxError:
            found = " ".join(repr(metadata[key]).split())
            reporter.warn(
                f"The model's file has {key} = {found:.60}, which is no valid value for "
                f"{flag_of(field)}. It is passed over."
            )
        else:
            values[field] = value

    mirostat = metadata.get(Keys.General.SAMPLING_MIROSTAT)
    if isinstance(mirostat, int | float) and mirostat:
        _warn_of_lacking_sampler("mirostat", reporter)
    if values:
        described = [f"{flag_of(field)} {_show(value)}" for field, value in values.items()]
        reporter.note(f"Sampling defaults from the model's file: {', '.join(described)}.")
    return values


def _parse(field: str, value: object, reporter: Reporter) -> Any:
    if field == "samplers":
        return _parse_sequence(value, reporter)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise NtxError("This is no number.")
    if not abs(value) <= _MAX_FLOAT32:
        raise NtxError("This is not finite.")
    if field not in _WHOLE_FIELDS:
        return float(str(np.float32(value)))  # The file holds 0.6 as 0.60000002.
    if value != int(value):
        raise NtxError("This is no whole number.")
    return 0 if field == "top_k" and value == -1 else int(value)


def _parse_sequence(value: object, reporter: Reporter) -> tuple[str, ...]:
    """Returns the samplers that we have, of those that the file names."""
    names = sampler_names(value) if isinstance(value, str) else ()
    known = tuple(name for name in names if name in DEFAULT_SAMPLERS)
    if not known:
        raise NtxError("This names no sampler.")
    lacking = [name for name in names if name not in known]
    if lacking:
        _warn_of_lacking_sampler(";".join(lacking), reporter)
    return known


def _warn_of_lacking_sampler(name: str, reporter: Reporter) -> None:
    reporter.warn(
        f"The model's file recommends the sampler {name!r:.60}, which ntx-gds lacks. "
        "It is passed over."
    )


def _show(value: object) -> str:
    return ";".join(value) if isinstance(value, tuple) else str(value)
