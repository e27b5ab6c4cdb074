"""A job's record names its model by the model's identity."""

from ntx_gds.modelfile.gguf_file import GGUFFile


def fingerprint(file: GGUFFile) -> str:
    return file.identity()
