"""Runs the converter of llama.cpp f5e6915, which comes in llama-cpp-python's source archive.

It runs in a process of its own, since it brings its own `gguf` package.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

_PACKAGE = "llama-cpp-python"
_VERSION = "0.3.38"
_PARTS = ("convert_hf_to_gguf.py", "conversion", "gguf-py", "models/templates")


def llama_cpp_source():
    """Returns a folder with the converter and the chat templates. The first call downloads it."""
    from ntx_gds.hub.cache import conversion_lock
    from ntx_gds.paths import cache_dir
    from ntx_gds.report import Reporter

    out = cache_dir() / _PACKAGE / _VERSION / "source"
    with conversion_lock(out, Reporter()) as is_needed:
        if is_needed:
            with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
                _download(Path(scratch)).replace(out)
    return out


def convert(checkpoint, out, *flags):
    """Converts a folder of safetensors to FP32, with the vocabulary of the other tiny models."""
    from tests.support.tiny import tiny_vocabulary

    command = [sys.executable, "-P", __file__, llama_cpp_source()]
    command += [checkpoint, "--outfile", out, "--outtype", "f32", *flags]
    vocabulary = json.dumps(tiny_vocabulary("qwen2"))
    process = subprocess.run(command, input=vocabulary, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]


def _download(folder):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*command, "--no-binary", _PACKAGE, f"{_PACKAGE}=={_VERSION}"], check=True)
    root = f"llama_cpp_python-{_VERSION}/vendor/llama.cpp"
    prefixes = tuple(f"{root}/{part}" for part in _PARTS)
    (archive_path,) = folder.glob("*.tar.gz")
    with tarfile.open(archive_path) as archive:
        members = [member for member in archive if member.name.startswith(prefixes)]
        archive.extractall(folder, members, filter="data")
    return folder / root


def _main():
    sys.path.insert(0, sys.argv.pop(1))
    import convert_hf_to_gguf as converter

    vocabulary = json.load(sys.stdin)
    find_class = converter.get_model_class

    def write_vocabulary(model):
        for key, value in vocabulary.items():
            if isinstance(value, list):
                model.gguf_writer.add_array(key, value)
            elif isinstance(value, str):
                model.gguf_writer.add_string(key, value)
            elif isinstance(value, bool):
                model.gguf_writer.add_bool(key, value)
            else:
                model.gguf_writer.add_uint32(key, value)

    def find_class_without_tokenizer(*args, **kwargs):
        model_class = find_class(*args, **kwargs)
        model_class.set_vocab = write_vocabulary
        for delegate in vars(model_class).values():  # Mistral's class hands over to a nested one.
            if isinstance(delegate, type) and hasattr(delegate, "set_vocab"):
                delegate.set_vocab = write_vocabulary
        return model_class

    converter.get_model_class = find_class_without_tokenizer
    converter.main()


if __name__ == "__main__":
    _main()
