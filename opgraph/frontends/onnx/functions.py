"""Replaces each call of a model's local functions with the function's body.

ONNX's inliner does that, but it ignores a function's default attributes, skips a function of
another opset, and has no limit on the size of its result. This module sees to these first.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import onnx
from onnx import inliner
from onnx.checker import ValidationError

from opgraph.errors import ModelError
from opgraph.frontends.onnx.nesting import all_nodes

MOST_NODES = 500_000
_MOST_COPIES = 10_000
_MOST_BYTES = 2**31 - 1
"""The largest protobuf message."""


class _Size(NamedTuple):
    """What a node becomes when every call in it is inlined."""

    nodes: int
    bytes: int


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model without calls of local functions. `model` itself is changed on the way."""
    calls = _Calls(model)
    try:
        size = calls.complete_all(list(model.graph.node))
        if size.nodes > MOST_NODES:
            raise ModelError(f"they make {size.nodes:,} nodes; the limit is {MOST_NODES:,}.")
        if size.bytes > _MOST_BYTES:
            raise ModelError(f"they make {size.bytes:,} bytes; the limit is {_MOST_BYTES:,}.")
        for function in calls.copies:
            _take_opsets(function, model)
        del model.functions[:]
        model.functions.extend(calls.copies)
        return inliner.inline_local_functions(model)
    except RecursionError:
        raise ModelError("one calls itself, or their calls are nested too deeply.") from None
    except (ValidationError, RuntimeError) as error:
        raise ModelError(str(error)) from error


def _form(op: str, opset: int) -> Any:
    """What an operator takes and gives. Most new versions of one only add element types."""
    if not onnx.defs.has(op, opset):
        return None
    schema = onnx.defs.get_schema(op, opset)
    defaults = {
        name: each.default_value.SerializeToString() for name, each in schema.attributes.items()
    }
    return tuple(each.name for each in schema.inputs), frozenset(defaults.items())


def _means_the_same(node: onnx.NodeProto, written_in: int, opset: int) -> bool:
    """A version may add inputs and attributes, whose defaults keep the earlier meaning."""
    forms = [_form(node.op_type, version) for version in sorted((written_in, opset))]
    if None in forms:
        return True  # Tools write some operators before the opset that added them.
    (inputs, defaults), (later_inputs, later_defaults) = forms
    used = {each.name for each in node.attribute}
    is_older = written_in < opset
    kept = len(node.input) <= len(inputs) and used <= {name for name, _ in defaults}
    return len(later_inputs) >= len(inputs) and defaults <= later_defaults and (is_older or kept)


def _take_opsets(function: onnx.FunctionProto, model: onnx.ModelProto) -> None:
    """Give a function the model's opsets, if its nodes mean the same in those."""
    versions = {each.domain.replace("ai.onnx", ""): each.version for each in model.opset_import}
    for own in function.opset_import:
        domain = own.domain.replace("ai.onnx", "")
        version = versions.setdefault(domain, own.version)
        standard = (n for n in all_nodes(function.node) if n.domain in ("", "ai.onnx"))
        for node in standard if not domain and version != own.version else ():
            if not _means_the_same(node, own.version, version):
                raise ModelError(
                    f"'{function.name}' has opset {own.version}, in which {node.op_type} is not "
                    f"what it is in the model's opset, {version}."
                )
        own.version = version


class _Calls:
    """Writes default attributes into the calls that omit them.

    A function may pass an attribute of its own on to another function. Whether the inner default
    applies then depends on the outer call. So each function is copied once for every set of
    attributes that it is called with, and a call names its copy as an overload.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._copied: dict[tuple, tuple[str, _Size]] = {}
        self.copies: list[onnx.FunctionProto] = []

    def complete_all(self, nodes: list[onnx.NodeProto]) -> _Size:
        sizes = [self._complete(node) for node in nodes]
        return _Size(sum(size.nodes for size in sizes), sum(size.bytes for size in sizes))

    def _complete(self, node: onnx.NodeProto) -> _Size:
        called = node.domain, node.op_type, node.overload
        if called not in self._functions:
            inner = self.complete_all([each for a in node.attribute for each in a.g.node])
            return _Size(1 + inner.nodes, node.ByteSize() + inner.bytes)
        function, given = self._functions[called], {each.name for each in node.attribute}
        node.attribute.extend(each for each in function.attribute_proto if each.name not in given)
        names = frozenset(each.name for each in node.attribute)
        if (called, names) not in self._copied:
            self._copied[called, names] = self._copy(function, names)
        node.overload, size = self._copied[called, names]
        return size

    def _copy(self, function: onnx.FunctionProto, given: frozenset[str]) -> tuple[str, _Size]:
        copy = onnx.FunctionProto()
        copy.CopyFrom(function)
        for node in copy.node:
            for each in list(node.attribute):
                if each.ref_attr_name and each.ref_attr_name not in given:
                    node.attribute.remove(each)
        size = self.complete_all(list(copy.node))
        copy.overload = str(len(self.copies))
        self.copies.append(copy)
        if len(self.copies) > _MOST_COPIES:
            raise ModelError(f"they are called in more than {_MOST_COPIES:,} different ways.")
        return copy.overload, size._replace(nodes=max(size.nodes, 1))
