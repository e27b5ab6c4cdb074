"""Measures the host's time to sample a token after a long context, with each kind of sampler.

The logits are random, and the context is a text file, repeated if it is too short. Only the GGUF's
vocabulary is read. The time to bring the logits from the GPU is not counted.
"""

import argparse
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import top_logits_of
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.sampling.sampler import Sampler
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.tokenizer.tokenizer import load_tokenizer

_ANSWER_TOKENS = 1000
_CONFIGS = {
    "The defaults": SamplerConfig(),
    "XTC": SamplerConfig(xtc_probability=0.5),
    "Typical-p": SamplerConfig(typical_p=0.9),
    "DRY": SamplerConfig(dry_multiplier=0.8),
    "Top-n-sigma": SamplerConfig(top_n_sigma=1.0),
    "Min-p alone": SamplerConfig(top_k=0, top_p=1.0),
    "Repeat penalty on all": SamplerConfig(repeat_penalty=1.1, repeat_last_n=-1),
    "Top-p without top-k": SamplerConfig(top_k=0),
}


def _measure(sampler: Sampler, text: list[int], logits: Array) -> tuple[int, float]:
    """Returns the top logits that the sampler asks for, and its CPU seconds for each token."""
    token_ids = text[:-_ANSWER_TOKENS]
    num_logits = sampler.num_logits_needed(len(logits), token_ids)
    top_logits = top_logits_of(logits, num_logits)
    sampler.sample(top_logits, token_ids)

    started_at = time.process_time()
    for token in text[-_ANSWER_TOKENS:]:
        token_ids.append(token)
        sampler.num_logits_needed(len(logits), token_ids)
        sampler.sample(top_logits, token_ids)
    return num_logits, (time.process_time() - started_at) / _ANSWER_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--context", type=int, default=100_000)
    options = parser.parse_args()

    tokenizer = load_tokenizer(open_gguf(options.model))
    file_tokens = tokenizer.encode(options.text.read_text())
    text = list(islice(cycle(file_tokens), options.context + _ANSWER_TOKENS))
    logits = np.random.default_rng(0).normal(0, 5, tokenizer.vocab_size).astype(np.float32)
    print(f"{tokenizer.vocab_size:,} tokens in the vocabulary, {len(file_tokens):,} in the file")
    for name, config in _CONFIGS.items():
        num_logits, seconds = _measure(Sampler(config, tokenizer), text, logits)
        print(f"{name:<24}{num_logits:>8,} logits{seconds * 1000:>8.2f} ms")


if __name__ == "__main__":
    main()
