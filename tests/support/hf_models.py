"""Saves small random transformers models and their tokenizers, as the hub would hold them."""

import io
import json

import sentencepiece
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.tiny import CHATML, SPECIALS

TEXT = (
    "The quick brown fox didn't jump over 1234567 lazy dogs; "
    "IT'S a HelloWorld test of the tokenizer.\n\n"
    "  Naïve cafés serve 42 crêpes, and then the other foxes went home/away.\n"
)
VOCAB_SIZE = 448  # more rows than the tokenizers have tokens, as in Qwen
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 0.7,
}
# These are settings for `save_model`, by model type. With them, everything that the type adds to
# Llama affects the logits.
MOE_SETTINGS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "tie_word_embeddings": True,
        **_GRANITE,
    },
}
GRANITE_SETTINGS = {"granite": _GRANITE}


def split_by(pattern):
    """Returns a byte-level pre-tokenizer that splits with the pattern."""
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def save_model(folder, model_type="llama", dtype=torch.float32, max_shard_size="1GB", **settings):
    """Saves a model with a byte-level tokenizer. Returns it in FP32, with the saved values."""
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "vocab_size": VOCAB_SIZE,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | heads | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weights in model.named_parameters():
        mean = 1.0 if "norm" in name else 0.0
        std = 0.3 if weights.ndim == 1 else 1.3 * weights.shape[-1] ** -0.5
        weights.normal_(mean, std)
        weights.copy_(weights.to(dtype))
    state = {name: weights.to(dtype) for name, weights in model.named_parameters()}
    model.save_pretrained(folder, state_dict=state, max_shard_size=max_shard_size)
    save_byte_level(folder, split_by(QWEN_PATTERN))
    return model


def save_byte_level(folder, pre_tokenizer):
    """Trains a byte-level BPE tokenizer on `TEXT`, and saves it with a chat template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_special_tokens(list(SPECIALS))
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": SPECIALS[0], "eos_token": SPECIALS[2], "add_bos_token": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(CHATML)
    return tokenizer


def save_sentencepiece(folder, **options):
    """Replaces the folder's tokenizer by a `tokenizer.model`, trained with Llama 2's options."""
    llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        vocab_size=380,
        hard_vocab_limit=False,
        remove_extra_whitespaces=False,
        minloglevel=2,
        **llama | options,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<s>", "eos_token": {"content": "</s>"}})
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
