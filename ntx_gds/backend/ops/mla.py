"""Declares multi-head latent attention (MLA)."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ntx_gds.backend.ops.core import Linear, Rows
from ntx_gds.backend.tensor import Tensor


class MlaDims(NamedTuple):
    """A model with MLA has this in `Dims.extras`. Its `head_dim` is kv_lora_rank + rope_dim."""

    qk_nope_head_dim: int  # the part of a head's query and key that rope leaves alone
    v_head_dim: int
    q_lora_rank: int  # It is 0 if q is projected in one step.


class MlaWeights(NamedTuple):
    """One layer's MLA weights, but for the output projection.

    `up` takes the latent to each head's key and value. It is either of these:
    - attn_k_b, [head, kv_lora_rank, qk_nope_head_dim], with attn_v_b, [head, v_head_dim,
      kv_lora_rank];
    - attn_kv_b, [head, qk_nope_head_dim + v_head_dim, kv_lora_rank].
    """

    q_down: tuple[Linear, Tensor] | None  # to [q_lora_rank], with the weight of the norm after it
    q: Linear  # to [head, qk_nope_head_dim + rope_dim]
    kv_down: Linear  # to [kv_lora_rank + rope_dim]: the latent, and the key for rope
    kv_norm: Tensor  # [kv_lora_rank]
    up: tuple[Tensor, Tensor] | Tensor
    scale: float  # of the attention scores


class MlaOps(ABC):
    """Multi-head latent attention, as in DeepSeek-V2.

    A token's KV slot holds its latent, and then one rotated key that all heads share.
    """

    @abstractmethod
    def mla(
        self,
        x: Tensor,
        norm: Tensor | None,
        weights: MlaWeights,
        angles: Tensor | None,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
        *,
        q_lora: Tensor | None = None,
        picks: Tensor | None = None,
        window: int = 0,
    ) -> None:
        """Norms x, stores the rows' latents and keys in the cache, and attends.

        Args:
            x: The input, [row, n_embd].
            angles: None if the keys have no rotated part.
            out: Receives [row, heads * v_head_dim].
            q_lora: The result of `q_down` before its norm, if the caller has it already.
            picks: A row attends only to these keys. ops/sparse.py describes them.
            window: A row sees only so many keys, or all if it is 0. It excludes `picks`.
        """
