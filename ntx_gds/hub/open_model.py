"""Opens the model that the user has named, with the parts of it that are files of their own."""

import os
import re
from contextlib import suppress

from ntx_gds.errors import NtxError
from ntx_gds.hub.resolve import resolve_model
from ntx_gds.modelfile import companions
from ntx_gds.modelfile.companion_names import is_mtp_name
from ntx_gds.modelfile.gguf_file import GGUFFile, open_gguf
from ntx_gds.report import Reporter


def open_model(
    spec: str, reporter: Reporter, table_spec: str | None = None, *, flag: str = "-m"
) -> GGUFFile:
    """Opens a model. If it lacks its n-gram table and none is named, it looks for one nearby."""
    if table_spec:
        table = open_gguf(resolve_model(table_spec, reporter, flag="--ple"))
        path = resolve_model(spec, reporter, with_table=False, flag=flag)
        return companions.with_table(open_gguf(path, may_lack_table=True), table)

    model = open_gguf(resolve_model(spec, reporter, flag=flag))
    found = companions.find_table(model) if companions.lacks_table(model) else None
    if found is None:
        return model
    reporter.note(f"The n-gram table is in {found.path}.")
    return companions.with_table(model, found)


def join_mtp_layer(model: GGUFFile, draft: str, reporter: Reporter) -> tuple[GGUFFile, str]:
    """Adds a separate MTP layer, if `draft` names one, or is "mtp" and there is one nearby.

    Returns the model, and what `draft` then means.
    """
    if draft != "mtp":
        layer = _open_if_mtp_layer(draft, reporter)
    elif companions.has_mtp_layer(model):
        layer = None
    else:
        layer = companions.find_mtp_layer(model)
        if layer:
            reporter.note(f"The multi-token-prediction layer is in {layer.path}.")
    if layer is None:
        return model, draft
    return companions.with_mtp_layer(model, layer), "mtp"


def _open_if_mtp_layer(spec: str, reporter: Reporter) -> GGUFFile | None:
    """Leaves a draft model, and any error in opening it, to the code that opens those."""
    file = None
    if os.path.isfile(spec) and spec.lower().endswith(".gguf"):
        with suppress(NtxError):
            file = open_gguf(resolve_model(spec, reporter))
    elif is_mtp_name(re.split("[/:]", spec)[-1]):
        file = open_gguf(resolve_model(spec, reporter, flag="--draft"))
    if file and not companions.is_mtp_only(file):
        file.close()
        return None
    return file
