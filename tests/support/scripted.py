"""A real model file whose weights make it recite a text, whatever it is asked."""

import numpy as np
from gguf import TokenType

from tests.support.tiny import SPECIALS, VOCAB, write_tiny
from tools.synthetic.vocab import byte_level_vocab

_FIRST, _END, _WIDTH = 256, VOCAB - 1, 64


def write_scripted(path, pieces, *, endless=False, template=None, **options):
    """Each piece is a token. The layer adds nothing, so each token alone decides the next.

    After a piece that comes twice, only a greedy run with a repeat penalty of 2 goes on to the second of its followers.
    """
    vocabulary = byte_level_vocab(VOCAB, SPECIALS, "smollm", bos=SPECIALS[0], eos=SPECIALS[2])
    ids = {piece: token for token, piece in enumerate(dict.fromkeys(pieces), _FIRST)}
    assert _FIRST + len(ids) <= VOCAB - len(SPECIALS)
    embedding, head = np.zeros((2, VOCAB, _WIDTH), np.float32)
    embedding[:, 0] = 1
    for place, (piece, token) in enumerate(ids.items(), 1):
        vocabulary["tokenizer.ggml.tokens"][token] = piece
        vocabulary["tokenizer.ggml.token_type"][token] = TokenType.USER_DEFINED.value
        embedding[token] = np.eye(_WIDTH)[place]
    script = [ids[piece] for piece in pieces]
    for before, token in zip(
        [_FIRST - 1, *script], [*script, _FIRST if endless else _END], strict=True
    ):
        place = before - _FIRST + 1
        head[token, place] = max(head[token, place], 8 if head[:, place].any() else 10)
    zeros = np.zeros((_WIDTH, _WIDTH), np.float32)
    tensors = {
        "token_embd.weight": embedding,
        "output.weight": head,
        "output_norm.weight": np.ones(_WIDTH, np.float32),
        "blk.0.attn_output.weight": zeros,
        "blk.0.ffn_down.weight": zeros,
    }
    metadata = vocabulary | {
        "tokenizer.ggml.merges": vocabulary["tokenizer.ggml.merges"][len(ids) :]
    }
    metadata |= {"tokenizer.chat_template": template} if template else {}
    shape = {"layers": 1, "n_embd": _WIDTH, "heads": 1, "kv_heads": 1, "n_ff": _WIDTH}
    return write_tiny(path, **shape, **options, metadata=metadata, extra=tensors)
