"""The decoder that all architectures share: embeddings, the layers of a diagram, and a head."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.core import KVType, Rows
from ntx_gds.backend.ops.mtp import PredictionOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.models.architectures import ARCHITECTURES, DENSE_ONLY
from ntx_gds.models.blocks.base import Block, State
from ntx_gds.models.blocks.delta_net import GatedDeltaNet
from ntx_gds.models.blocks.moe import Mixture
from ntx_gds.models.blocks.mtp import OWN_HEAD_NORM, Join
from ntx_gds.models.metadata import Keys, damaged
from ntx_gds.models.spec import Diagram
from ntx_gds.models.tensor_map import Inventory, linear


class Decoder:
    """Made from the header alone. The `skipped` layers are left out, and the rest renumbered.

    With `predicts`, it also has the file's first multi-token-prediction layer, which is otherwise never read.
    """

    def __init__(
        self, file: GGUFFile, kv_type: KVType = "f16", skipped: Collection[int] = (), *, predicts: bool = False
    ) -> None:
        keys, have = Keys(file), Inventory(file, dict(file.tensors))
        diagram = _draw(keys, have)
        self.file, self.architecture, self.trained_context = (
            file,
            keys.architecture,
            keys.size("context_length", 1 << 32),
        )
        self.dims, self.rope, self.scales = replace(diagram.dims, kv_type=kv_type), diagram.rope, diagram.scales
        if kv_type == "q8_0" and (size := self.dims.head_size) % 32:
            raise NtxError(f"--kv-type q8_0 needs a head size that is a multiple of 32, not {size}. Use f16.")

        have, table = replace(have, scaled=diagram.scales), (self.dims.vocabulary, self.dims.width)
        embedding = have.matrix("token_embd.weight", *table)
        output = (
            have.linear("output", *table)
            if "output.weight" in have
            else {"output.weight": embedding["token_embd.weight"]}
        )
        self.embedding = have.unit("embedding", embedding)
        self.head = have.unit("head", output | have.floats("output_norm.weight", self.dims.width))
        blocks = keys.size("block_count", 1024)
        count = blocks - keys.count("nextn_predict_layers", blocks - 1)
        layers = [diagram.layer(have.layer(number), number) for number in range(count)]
        self._layers = [layer for number, layer in enumerate(layers) if number not in skipped]
        self.prediction = _prediction(diagram, have, count, blocks) if predicts else ()
        for number in range(count, blocks):
            have.layer(number).pass_over()
        have.check_all_claimed(keys.architecture)

        self.layers, self.units = len(self._layers), [block.unit for layer in self._layers for block in layer]
        self.fixed = [self.head, *(block.unit for block in self.prediction)]  # resident, and used at any time
        self._blocks = [*(block for layer in self._layers for block in layer), *self.prediction]
        self.dims = replace(self.dims, extras=tuple({type(b.sizes): b.sizes for b in self._blocks if b.sizes}.values()))
        self.cached = [block for block in self._blocks if block.has_kv]
        self.recurrent = [block for block in self._blocks if isinstance(block, GatedDeltaNet)]
        mixtures = [block for block in self._blocks if isinstance(block, Mixture)]
        self.stacks, self.experts = [each.stack for each in mixtures], mixtures[0].experts if mixtures else None
        for mixture, following in pairwise(each for each in mixtures if each not in self.prediction):
            mixture.following = following
        if not self.cached:
            raise damaged(file, "no layer has attention")

    @property
    def fixed_bytes(self) -> int:
        return sum(unit.nbytes for unit in self.fixed)

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent layers."""
        return sum(4 * block.dims.state_floats for block in self.recurrent)

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return {name: each for block in self._blocks for name, each in block.scratch(rows, chunk_rows).items()}

    def layer(self, index: int, s: State, chunks: Sequence[Rows]) -> None:
        _run(self._layers[index], s, chunks)

    def logits(self, s: State, x: Tensor, out: Tensor, *, normed: bool = False) -> None:
        with s.weights.use(self.head) as w:
            s.ops.linear(x, linear(w | s.scales, "output"), out, norm=None if normed else w["output_norm.weight"])

    def final_norm(self, s: State, x: Tensor) -> None:
        with s.weights.use(self.head) as w:
            s.extra(PredictionOps).norm(x, w["output_norm.weight"], x)

    def predict(self, s: State, chunks: Sequence[Rows]) -> None:
        """From the stream and the scratch `hidden`, as `Join` takes them, to a normed stream."""
        _run(self.prediction, s, chunks)
        with s.weights.use(self.head) as head, s.weights.use(self.prediction[0].unit) as own:
            for rows in chunks:
                x = rows.of(s.x)
                s.extra(PredictionOps).norm(x, own.get(OWN_HEAD_NORM, head["output_norm.weight"]), x)


def _draw(keys: Keys, have: Inventory) -> Diagram:
    path, name = keys.file.path, keys.architecture
    if name not in ARCHITECTURES:
        raise NtxError(f"{path} has the architecture {name[:80]!r}. Supported: {', '.join(ARCHITECTURES)}.")
    if name in DENSE_ONLY and keys.count("expert_count", 4096):
        mixtures = ", ".join(each for each in ARCHITECTURES if each not in DENSE_ONLY)
        raise NtxError(f"{path} is a {name} with experts. Those are supported only in {mixtures}.")
    if "token_embd.weight" not in have:
        raise NtxError(f"{path} has no tensor token_embd.weight, so it cannot run. Use a whole model.")
    dims = (diagram := ARCHITECTURES[name](keys, have)).dims
    if not dims.latent and (size := keys.size("attention.value_length", 1024, dims.head_size)) != dims.head_size:
        raise keys.unsupported(f"whose attention.value_length is {size} where a key has {dims.head_size} values")
    return diagram


def _prediction(diagram: Diagram, have: Inventory, number: int, blocks: int) -> tuple[Block, ...]:
    layer = have.layer(number)
    if not (diagram.predicts and number < blocks and "nextn.eh_proj.weight" in layer):
        raise NtxError(
            f"{have.file.path} has no multi-token-prediction layer for --draft mtp. "
            "Use a file that keeps it, or --draft lookup, a small model, or none."
        )
    return Join(layer, diagram.dims.width), *diagram.layer(layer, number)


def _run(blocks: Iterable[Block], s: State, chunks: Sequence[Rows]) -> None:
    for block in blocks:
        if block.unit not in s.weights:  # a sketch may lack it
            continue
        if block.waits:
            _run_block(block, s, chunks)
        else:
            s.piece(block, partial(_run_block, block, s, chunks))


def _run_block(block: Block, s: State, chunks: Sequence[Rows]) -> None:
    with s.weights.use(block.unit) as w:
        block.run(w | s.scales, s, chunks)
