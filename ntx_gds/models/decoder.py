"""The decoder that all architectures share: embeddings, the layers of a diagram, and a head."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.core import KVType, Rows
from ntx_gds.backend.ops.mtp import MtpOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.models.architectures import ARCHITECTURES, DENSE_ONLY
from ntx_gds.models.blocks.base import Block, ForwardContext
from ntx_gds.models.blocks.delta_net import GatedDeltaNet
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.mtp import OWN_HEAD_NORM, MtpInput
from ntx_gds.models.metadata import Metadata, damaged
from ntx_gds.models.spec import ModelSpec
from ntx_gds.models.tensor_map import TensorMap, linear


class Decoder:
    """Made from the header alone. The `skipped` layers are left out, and the rest renumbered.

    With `predicts`, it also has the file's first multi-token-prediction layer, which is otherwise never read.
    """

    def __init__(
        self,
        file: GGUFFile,
        kv_type: KVType = "f16",
        skipped: Collection[int] = (),
        *,
        with_mtp: bool = False,
    ) -> None:
        metadata, tensor_map = Metadata(file), TensorMap(file, dict(file.tensors))
        spec = _draw(metadata, tensor_map)
        self.file, self.architecture, self.trained_context = (
            file,
            metadata.architecture,
            metadata.size("context_length", 1 << 32),
        )
        self.dims, self.rope, self.scales = (
            replace(spec.dims, kv_type=kv_type),
            spec.rope,
            spec.scales,
        )
        if kv_type == "q8_0" and (size := self.dims.head_dim) % 32:
            raise NtxError(
                f"--kv-type q8_0 needs a head size that is a multiple of 32, not {size}. Use f16."
            )

        tensor_map, table = (
            replace(tensor_map, scaled=spec.scales),
            (self.dims.vocab_size, self.dims.n_embd),
        )
        embedding = tensor_map.matrix("token_embd.weight", *table)
        output = (
            tensor_map.linear("output", *table)
            if "output.weight" in tensor_map
            else {"output.weight": embedding["token_embd.weight"]}
        )
        self.embedding = tensor_map.unit("embedding", embedding)
        self.head = tensor_map.unit(
            "head", output | tensor_map.floats("output_norm.weight", self.dims.n_embd)
        )
        blocks = metadata.size("block_count", 1024)
        count = blocks - metadata.count("nextn_predict_layers", blocks - 1)
        layers = [spec.layer(tensor_map.layer(number), number) for number in range(count)]
        self._layers = [layer for number, layer in enumerate(layers) if number not in skipped]
        self.mtp = _prediction(spec, tensor_map, count, blocks) if with_mtp else ()
        for number in range(count, blocks):
            tensor_map.layer(number).pass_over()
        tensor_map.check_all_claimed(metadata.architecture)

        self.layers, self.units = (
            len(self._layers),
            [block.unit for layer in self._layers for block in layer],
        )
        self.fixed = [
            self.head,
            *(block.unit for block in self.mtp),
        ]  # resident, and used at any time
        self._blocks = [*(block for layer in self._layers for block in layer), *self.mtp]
        self.dims = replace(
            self.dims,
            extras=tuple({type(b.sizes): b.sizes for b in self._blocks if b.sizes}.values()),
        )
        self.kv_blocks = [block for block in self._blocks if block.has_kv]
        self.recurrent = [block for block in self._blocks if isinstance(block, GatedDeltaNet)]
        mixtures = [block for block in self._blocks if isinstance(block, MoE)]
        self.expert_layers, self.moe_config = (
            [each.stack for each in mixtures],
            mixtures[0].experts if mixtures else None,
        )
        for moe, following in pairwise(each for each in mixtures if each not in self.mtp):
            moe.following = following
        if not self.kv_blocks:
            raise damaged(file, "no layer has attention")

    @property
    def fixed_bytes(self) -> int:
        return sum(unit.nbytes for unit in self.fixed)

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent layers."""
        return sum(4 * block.dims.state_floats for block in self.recurrent)

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return {
            name: each
            for block in self._blocks
            for name, each in block.scratch(rows, chunk_rows).items()
        }

    def layer(self, index: int, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        _run(self._layers[index], ctx, chunks)

    def logits(self, ctx: ForwardContext, x: Tensor, out: Tensor, *, normed: bool = False) -> None:
        with ctx.weights.use(self.head) as weights:
            ctx.ops.linear(
                x,
                linear(weights | ctx.scales, "output"),
                out,
                norm=None if normed else weights["output_norm.weight"],
            )

    def final_norm(self, ctx: ForwardContext, x: Tensor) -> None:
        with ctx.weights.use(self.head) as weights:
            ctx.extra(MtpOps).norm(x, weights["output_norm.weight"], x)

    def run_mtp(self, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        """From the stream and the scratch `hidden`, as `Join` takes them, to a normed stream."""
        _run(self.mtp, ctx, chunks)
        with ctx.weights.use(self.head) as head, ctx.weights.use(self.mtp[0].unit) as own:
            for rows in chunks:
                x = rows.of(ctx.x)
                ctx.extra(MtpOps).norm(x, own.get(OWN_HEAD_NORM, head["output_norm.weight"]), x)


def _draw(metadata: Metadata, tensor_map: TensorMap) -> ModelSpec:
    path, name = metadata.file.path, metadata.architecture
    if name not in ARCHITECTURES:
        raise NtxError(
            f"{path} has the architecture {name[:80]!r}. Supported: {', '.join(ARCHITECTURES)}."
        )
    if name in DENSE_ONLY and metadata.count("expert_count", 4096):
        mixtures = ", ".join(each for each in ARCHITECTURES if each not in DENSE_ONLY)
        raise NtxError(f"{path} is a {name} with experts. Those are supported only in {mixtures}.")
    if "token_embd.weight" not in tensor_map:
        raise NtxError(
            f"{path} has no tensor token_embd.weight, so it cannot run. Use a whole model."
        )
    dims = (spec := ARCHITECTURES[name](metadata, tensor_map)).dims
    if (
        not dims.kv_lora_rank
        and (size := metadata.size("attention.value_length", 1024, dims.head_dim)) != dims.head_dim
    ):
        raise metadata.unsupported(
            f"whose attention.value_length is {size} where a key has {dims.head_dim} values"
        )
    return spec


def _prediction(
    spec: ModelSpec, tensor_map: TensorMap, number: int, blocks: int
) -> tuple[Block, ...]:
    layer = tensor_map.layer(number)
    if not (spec.supports_mtp and number < blocks and "nextn.eh_proj.weight" in layer):
        raise NtxError(
            f"{tensor_map.file.path} has no multi-token-prediction layer for --draft mtp. "
            "Use a file that keeps it, or --draft lookup, a small model, or none."
        )
    return MtpInput(layer, spec.dims.n_embd), *spec.layer(layer, number)


def _run(blocks: Iterable[Block], ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
    for block in blocks:
        if block.unit not in ctx.weights:  # a sketch may lack it
            continue
        if block.waits:
            _run_block(block, ctx, chunks)
        else:
            ctx.run_graph_piece(block, partial(_run_block, block, ctx, chunks))


def _run_block(block: Block, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
    with ctx.weights.use(block.unit) as weights:
        block.run(weights | ctx.scales, ctx, chunks)
