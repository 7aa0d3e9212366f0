"""Refuses a file that the converters would misread, before any of them runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from functools import cache

import onnx
from onnx.defs import OpSchema

from opgraph.errors import InvalidOnnxError, ModelError
from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.node import node_name, operator_name
from opgraph.names import some_of

OLDEST_OPSET = 9
NEWEST_OPSET = 29


def check_file(file: OnnxFile, built_in: Collection[str], added: Collection[str]) -> None:
    """`built_in` and `added` name the operators that we, and the user's plugins, convert."""
    _check_operators(file, {*built_in, *added})
    if ours := {operator_name(node) for node in file.graph.node}.difference(added):
        _check_opset(file, ours)


def check_valid(file: OnnxFile, added: Collection[str]) -> None:
    """Refuse a file that the converters could read only by ignoring a part of it."""
    _check_names(file)
    ours = [node for node in file.graph.node if operator_name(node) not in added]
    if ours and file.opset > (installed := onnx.defs.onnx_opset_version()):
        raise InvalidOnnxError(
            f"'{file.path}' has opset {file.opset}, but onnx {onnx.__version__} knows opsets only "
            f"up to {installed}. Export the model with an older opset, or upgrade onnx."
        )
    for node in ours:
        _check_attributes(node, file.opset)


def _check_operators(file: OnnxFile, supported: Collection[str]) -> None:
    missing: dict[str, list[str]] = {}
    for node in file.graph.node:
        if (op := operator_name(node)) not in supported:
            missing.setdefault(op, []).append(f"'{node_name(node)}'")
    if missing:
        lines = [
            f"  {op}: {', '.join(names[:5])}" + (f" and {len(names) - 5} more" * (len(names) > 5))
            for op, names in sorted(missing.items())
        ]
        raise ModelError(
            f"'{file.path}' uses operators that are not supported:\n" + "\n".join(lines) + "\n"
            "Export the model without them, or add them with --plugin. docs/models.md lists the "
            "supported ones."
        )


def _check_names(file: OnnxFile) -> None:
    names = Counter(name for node in file.graph.node for name in node.output if name)
    names.update(tensor.name for tensor in file.graph.initializer)
    names.update(value.name for value in file.inputs)
    if twice := [name for name, count in names.items() if count > 1]:
        raise InvalidOnnxError(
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
    changed = sorted(op for op in operators if _version(op, file.opset) != _version(op, nearest))
    if changed:
        raise ModelError(
            f"'{file.path}' has opset {file.opset}, in which {', '.join(changed)} differ from the "
            f"supported opsets, {OLDEST_OPSET} to {NEWEST_OPSET}. Convert it with "
            "onnx.version_converter."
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
    known = _attributes(node.op_type, opset)
    for each in node.attribute:
        # ONNX leaves names that start with two underscores to tools, for their own notes.
        if each.name not in known and not each.name.startswith("__"):
            raise InvalidOnnxError(
                f"{node.op_type} '{node_name(node)}' has the attribute '{each.name}', which ONNX "
                f"does not define for it in opset {opset}. Its attributes are: "
                f"{', '.join(sorted(known)) or 'none'}."
            )
