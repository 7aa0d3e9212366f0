"""Recognises the Loop that PyTorch's two exporters write for `nn.EmbeddingBag`.

It has an iteration for each row of the batch. Unrolled, it would fix the batch size, and make
thousands of tiny nodes. And the bags' offsets may be data, which no unrolling can follow.

The body is written out as a formula in the iteration's number `i`, and compared with the exporters'
formulas. In these, `$name` stands for any value that is the same in every iteration.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from opgraph.build.bags import pooled_bags
from opgraph.errors import ModelError
from opgraph.frontends.onnx.converters.node import OnnxNode, Result, TensorList
from opgraph.frontends.onnx.nesting import all_nodes, names_read, subgraphs
from opgraph.frontends.working_out import worked_out
from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Tensor

_MOST_NODES = 60
"""In a body that is looked at. The exporters' have about half as many."""

_START, _END = "Slice($offsets,i,Add(i,1))", "Slice($offsets,Add(i,1),Add(i,2))"
_ROWS, _LEFT = f"Slice($rows,{_START},{_END})", f"Sub($total,{_START})"
_SUM = f"ReduceSum({_ROWS},0,keep)"
_POOLED = {
    "sum": _SUM,
    "mean": f"If(Equal(i,$last),If(Greater({_LEFT},0),Div({_SUM},{_LEFT}),{_SUM}),"
    f"ReduceMean({_ROWS},0,keep))",
    "max": f"ReduceMax(If(Equal(i,$last),Slice($rows,{_START},$total),{_ROWS}),0,keep)",
}
_DEFAULT_EXPORTER = {
    mode: f"Less(Add(i,1),$bags);Add(i,1);"
    f"SequenceInsert(list,If(Equal({_START},{_END}),$zeros,{pooled}))"
    for mode, pooled in _POOLED.items()
}
_BOUNDS = "Gather($offsets,i),Gather($ends,i),0"
_LOOKED_UP = f"Gather($table,Slice($ids,{_BOUNDS}))"
_LEGACY_EXPORTER = [
    (mode, f"1;Reduce{mode.title()}({rows},0)")
    for mode in _POOLED
    for rows in (_LOOKED_UP, f"Mul({_LOOKED_UP},Column(Slice($weights,{_BOUNDS})))")
]


class _Formula:
    """Writes a loop's values as text. Those that no iteration changes are converted on the way."""

    def __init__(self, call: OnnxNode, body: onnx.GraphProto) -> None:
        self._call, self._varying = call, {info.name for info in body.input}
        self._words = {body.input[0].name: "i"}
        for info, first in zip(body.input[2:], call.inputs[2:], strict=True):
            is_count = isinstance(first, Tensor) and _number(call, first) == 0
            self._words[info.name] = "list" if first == TensorList() else "i" if is_count else "?"
        self._makers = {name: node for node in all_nodes(body.node) for name in node.output}
        for node in all_nodes(body.node):
            if names_read(node) & self._varying:
                self._varying.update(node.output)
        self.values: dict[str, Tensor] = {}

    def text(self, name: str) -> str:
        if name not in self._varying:
            return self._invariant(name)
        if name not in self._makers:
            return self._words.get(name, "?")
        if name not in self._words:
            self._words[name] = self._of_node(self._makers[name])[:2000]
        return self._words[name]

    def _of_node(self, node: onnx.NodeProto) -> str:
        op, attrs = (
            node.op_type,
            {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute},
        )
        parts = [self.text(name) for name in node.input if name]
        parts += map(str, attrs.get("axes", ()))
        is_index = not re.search("Reduce|Slice.*Gather", parts[0]) or parts[0].startswith("Sub(")
        if op == "Identity" or (op in ("Cast", "CastLike", "Reshape", "Unsqueeze") and is_index):
            return parts[0]
        if op == "Unsqueeze" and parts[1:] == ["1"]:
            return f"Column({parts[0]})"
        if op == "If":
            parts += [
                self.text(attrs[each].output[0].name) for each in ("then_branch", "else_branch")
            ]
        elif subgraphs(node) or attrs.get("axis"):
            return "?"
        keeps = op.startswith("Reduce") and attrs.get("keepdims", 1)
        return f"{op}({','.join(parts + ['keep'] * keeps)})"

    def _invariant(self, name: str) -> str:
        value = self._converted(name)
        if not isinstance(value, Tensor):
            return "?"
        number = _number(self._call, value)
        word = str(number) if isinstance(number, int) else f"%{len(self.values)}"
        word = next((w for w, known in self.values.items() if known.value == value.value), word)
        self.values.setdefault(word, value)
        return word

    def _converted(self, name: str) -> Result:
        if node := self._makers.pop(name, None):
            for each in sorted(
                names_read(node) & self._makers.keys() if subgraphs(node) else node.input
            ):
                if each:
                    self._converted(each)
            self._call.scope.convert_nodes([node])
        return self._call.scope.read(name)


def _number(call: OnnxNode, x: Tensor) -> Any:
    """The value of one known integer or boolean, or else None."""
    values = None if x.value.is_float or x.value.size != 1 else worked_out(call.builder, x)
    return None if values is None else values.item() * 1


def _match(formula: str, text: str, values: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    seen = set()

    def group(name: re.Match) -> str:
        is_new = name[1] not in seen
        seen.add(name[1])
        return rf"(?P<{name[1]}>%?\d+)" if is_new else f"(?P={name[1]})"

    found = re.fullmatch(re.sub(r"\\\$(\w+)", group, re.escape(formula)), text)
    return found and {name: values[word] for name, word in found.groupdict().items()}


def _common_length(call: OnnxNode, offsets: Tensor, rows: Dim) -> Dim | None:
    """The length of the bags, if the offsets are known to give all the same one."""
    b = call.builder
    if (values := worked_out(b, offsets)) is not None:
        steps = set(np.diff(values).tolist())
        return steps.pop() if len(steps) == 1 and (values[0], values[-1]) == (0, rows) else None
    joined = b.producer(offsets.value, "Concat")
    counted = joined and b.producer(joined.inputs[0], "Range")
    if joined and counted and counted.attrs["start"] == 0 and len(joined.inputs) == 2:
        step, end = counted.attrs["step"], _number(call, Tensor(b, joined.inputs[1]))
        return step if end == rows and b.equal(counted.outputs[0].shape[0] * step, rows) else None
    return None


def _from_default_exporter(call: OnnxNode, mode: str, found: Mapping[str, Tensor]) -> Any:
    b, rows, offsets = call.builder, found["rows"], found["offsets"]
    bags, total = offsets.shape[0] - 1, rows.shape[0]
    zeros = worked_out(b, b.frozen(found["zeros"]))  # An empty bag's result is no parameter.
    wanted = {"bags": bags, "last": bags - 1, "total": total}
    fits = all(_number(call, found[name]) == wanted[name] for name in wanted.keys() & found.keys())
    if not fits or zeros is None or zeros.any() or call.optional(0) or not b.at_most(1, bags):
        return None
    length = _common_length(call, offsets, total)
    # Its last bag's mean and maximum reach to the last row, whatever the last offset is.
    starts = offsets.apply("Slice", axis=0, start=0, count=bags)
    reaching = starts.apply("Concat", b.constant(total, offsets.dtype).reshape((1,)))
    if mode == "mean" and not length:
        sizes = reaching.apply("Slice", axis=0, start=1, count=bags) - starts
        divisor = sizes.apply("Max", 1).cast(rows.dtype).reshape((bags, 1))
        pooled = pooled_bags(rows, offsets, "sum") / divisor
    else:
        pooled = pooled_bags(rows, reaching if mode == "max" else offsets, mode, length)
    return [b.constant(bags, "int64"), TensorList(joined=pooled)]


def _from_legacy_exporter(call: OnnxNode, mode: str, found: Mapping[str, Tensor]) -> Any:
    b, offsets, ends = call.builder, found["offsets"], found["ends"]
    bags = ends.shape[0]
    if not call.optional(0) or _number(call, call[0]) != bags or _number(call, call[1]) != 1:
        return None
    cut, known = b.producer(ends.value, "Slice"), [worked_out(b, x) for x in (offsets, ends)]
    is_cut = cut and (cut.inputs[0], cut.attrs["start"], cut.attrs["step"]) == (offsets.value, 1, 1)
    if known[0] is not None and known[1] is not None:
        is_cut = np.array_equal(known[0][1:], known[1])
    if not is_cut or offsets.shape != (bags + 1,) or found["ids"].rank != 1:
        return None
    rows = found["table"].apply("Gather", found["ids"])
    if weights := found.get("weights"):
        rows = rows * weights.reshape((*weights.shape, 1))
    return [pooled_bags(rows, offsets, mode, _common_length(call, offsets, rows.shape[0]))]


def as_embedding_bag(call: OnnxNode) -> list[Result] | None:
    """The results of a Loop, if it is an embedding bag."""
    body = call.attr("body")
    ops = [node.op_type for node in all_nodes(body.node)]
    reduces = any(op.startswith("Reduce") for op in ops)
    if len(ops) > _MOST_NODES or "Slice" not in ops or not reduces or not call.optional(1):
        return None
    formula = _Formula(call, body)
    try:
        text = ";".join(formula.text(info.name) for info in body.output)
    except ModelError:  # perhaps in a branch that never runs
        return None
    for forms, read in (
        (_DEFAULT_EXPORTER.items(), _from_default_exporter),
        (_LEGACY_EXPORTER, _from_legacy_exporter),
    ):
        for mode, form in forms:
            found = _match(form, text, formula.values)
            if (
                found
                and found["offsets"].rank == 1
                and (found.get("rows") or found["table"]).rank == 2
            ):
                return read(call, mode, found)
    return None
