"""Refuses a file that the converters would misread, before any of them runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache

import onnx
from onnx.defs import OpSchema

from opgraph.errors import ModelError
from opgraph.frontends.onnx.converters.node import node_name, operator_name
from opgraph.frontends.onnx.file import OLDEST_OPSET, OnnxFile
from opgraph.frontends.onnx.nesting import all_nodes
from opgraph.names import some_of

NEWEST_OPSET = 29

_OF_ONNXRUNTIME = {
    "Attention": "do_rotary mask_filter_value num_heads past_present_share_buffer "
    "qkv_hidden_sizes rotary_embedding_dim scale unidirectional",
    "DequantizeLinear": "axis",
    "EmbedLayerNormalization": "epsilon mask_index_type",
    "FusedConv": "activation activation_params auto_pad dilations group kernel_shape pads strides",
    "FusedGemm": "activation activation_alpha activation_beta activation_gamma alpha beta transA "
    "transB",
    "FusedMatMul": "alpha transA transB transBatchA transBatchB",
    "GatherBlockQuantized": "bits block_size gather_axis quantize_axis",
    "GroupQueryAttention": "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width "
    "kv_num_heads local_window_size num_heads q_norm_epsilon qk_norm_epsilon qk_output "
    "rotary_interleaved scale sliding_window_cache smooth_softmax softcap v_quant_type",
    "MatMulNBits": "K N accuracy_level bits block_size weight_prepacked",
    "MultiHeadAttention": "mask_filter_value num_heads scale unidirectional",
    "QAttention": "do_rotary mask_filter_value num_heads past_present_share_buffer scale "
    "unidirectional",
    "QuantizeLinear": "axis",
    "QuickGelu": "alpha",
    "RotaryEmbedding": "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
    "SimplifiedLayerNormalization": "axis epsilon stash_type",
    "SkipLayerNormalization": "epsilon stash_type",
    "SkipSimplifiedLayerNormalization": "epsilon stash_type",
}
"""The attributes of onnxruntime's own operators, for which onnx has no definitions."""


def check_file(file: OnnxFile, built_in: Collection[str], added: Collection[str]) -> None:
    """`built_in` and `added` name the operators that we, and the user's plugins, convert."""
    check_operators(file, file.graph.node, {*built_in, *added})
    ours = {operator_name(node) for node in all_nodes(file.graph.node)}.intersection(built_in)
    if standard := {op for op in ours.difference(added) if "." not in op}:
        _check_opset(file, standard)
    _check_valid(file, ours.difference(added))


def _check_valid(file: OnnxFile, ours: Collection[str]) -> None:
    """Refuse a file that the converters could read only by ignoring a part of it.

    `ours` names the operators for which the built-in converters are used.
    """
    _check_names(file)
    nodes = [node for node in all_nodes(file.graph.node) if operator_name(node) in ours]
    if nodes and file.opset > (installed := onnx.defs.onnx_opset_version()):
        raise ModelError(
            f"'{file.path}' has opset {file.opset}, but onnx {onnx.__version__} knows opsets only "
            f"up to {installed}. Export the model with an older opset, or upgrade onnx."
        )
    for node in nodes:
        _check_attributes(node, file.opset)


def check_operators(
    file: OnnxFile, nodes: Iterable[onnx.NodeProto], supported: Collection[str]
) -> None:
    """A subgraph's nodes are checked only once it is clear that it runs."""
    missing: dict[str, list[str]] = {}
    for node in nodes:
        if (op := operator_name(node)) not in supported:
            missing.setdefault(op, []).append(f"'{node_name(node)}'")
    if missing:
        lines = [
            f"  {op}: {', '.join(names[:5])}"
            + (f" and {len(names) - 5} more" if len(names) > 5 else "")
            for op, names in sorted(missing.items())
        ]
        raise ModelError(
            f"'{file.path}' uses operators that are not supported:\n" + "\n".join(lines) + "\n"
            "Export the model without them, or add them with --plugin. "
            "docs/reference/onnx.md lists the supported ones."
        )


def _check_names(file: OnnxFile) -> None:
    names = Counter(name for node in file.graph.node for name in node.output if name)
    names.update(tensor.name for tensor in file.graph.initializer)
    stored = {tensor.name for tensor in file.graph.initializer}
    names.update(info.name for info in file.graph.input if info.name not in stored)
    if twice := [name for name, count in names.items() if count > 1]:
        raise ModelError(
            f"'{file.path}' defines {some_of(twice)} more than once, which ONNX forbids. Rename "
            "that tensor in the source model, and export it again."
        )


def _check_opset(file: OnnxFile, operators: Collection[str]) -> None:
    """An opset outside our range will do if it defines these operators as one inside does."""
    if file.opset < 1:
        raise ModelError(
            f"'{file.path}' uses ONNX's standard operators, but does not say of which opset. "
            "Export it again."
        )
    nearest = min(max(file.opset, OLDEST_OPSET), NEWEST_OPSET)
    advice = (
        "onnx.version_converter cannot convert it"
        if file.opset < nearest
        else "Convert it with onnx.version_converter"
    )
    changed = sorted(op for op in operators if _version(op, file.opset) != _version(op, nearest))
    if changed:
        raise ModelError(
            f"'{file.path}' has opset {file.opset}, in which {', '.join(changed)} differ from the "
            f"supported opsets, {OLDEST_OPSET} to {NEWEST_OPSET}. {advice}."
        )


def _version(op: str, opset: int) -> int | None:
    return onnx.defs.get_schema(op, opset).since_version if onnx.defs.has(op, opset) else None


@cache
def _attributes(op: str, opset: int) -> dict[str, OpSchema.Attribute]:
    """Tools write some operators, such as LayerNormalization, before the opset that added them."""
    versions = range(opset, onnx.defs.onnx_opset_version() + 1)
    first = next((version for version in versions if onnx.defs.has(op, version)), None)
    if first is None:
        raise ModelError(f"onnx {onnx.__version__} does not know {op}. Upgrade onnx.")
    return onnx.defs.get_schema(op, first).attributes


def _check_attributes(node: onnx.NodeProto, opset: int) -> None:
    is_standard = "." not in operator_name(node)
    known: Collection[str]
    if is_standard and node.op_type != "SimplifiedLayerNormalization":
        known, verdict = (
            _attributes(node.op_type, opset),
            f"ONNX does not define for it in opset {opset}",
        )
    else:
        known, verdict = _OF_ONNXRUNTIME.get(node.op_type, "").split(), "is not known for it"
    for each in node.attribute:
        # ONNX leaves names that start with two underscores to tools, for their own notes.
        if each.name not in known and not each.name.startswith("__"):
            raise ModelError(
                f"{node.op_type} '{node_name(node)}' has the attribute '{each.name}', which "
                f"{verdict}. Its attributes are: {', '.join(sorted(known)) or 'none'}."
            )
