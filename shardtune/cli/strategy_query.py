"""The strategies of one operator, for `shardtune strategies`."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opgraph.build.builder import Builder
from opgraph.build.rewrite import as_tuple
from opgraph.errors import OptionError, StrategyError
from opgraph.ir.dims import Dim, Expr, Shape, product, symbol
from opgraph.ir.graph import Node
from opgraph.ops import OPERATORS, lookup
from opgraph.ops.record import Operator
from opgraph.serialize import Json
from shardtune.options.values import whole
from strategy.cost.hardware import MAX_DEVICES
from strategy.layouts.factoring import Factoring, factor_node
from strategy.layouts.layout import Layout
from strategy.layouts.sharding import Sharding, format_strategy, on_own_matrix, settle
from strategy.layouts.splits import InvalidStrategy, Policy, counts_of, enumerate_counts
from strategy.space.pins import parse_strategy

_ALIASES = {"ConstantOfShape": "FillV2", "Gemm": "MatMul", "LayerNormalization": "LayerNorm"}
_DYNAMIC = symbol("n")


def _parse_shape(text: str) -> Shape:
    """All dynamic sizes are one symbol, so that they agree wherever the operator needs it."""
    words = [word for word in re.split(r"[,x\s]+", text.strip("[]() ")) if word]
    if not all(re.fullmatch(r"-1|[1-9]\d*", word) for word in words):
        raise OptionError(f"--shape '{text}' is not a list of sizes, like 8,16 or -1,16.")
    return tuple(_DYNAMIC if word == "-1" else int(word) for word in words)


def _parse_attr(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    if value.strip().lower() in ("true", "false"):
        return name.strip(), value.strip().lower() == "true"
    try:
        return name.strip(), ast.literal_eval(value.strip())
    except (ValueError, SyntaxError):
        return name.strip(), value.strip()


def _check_flags(op: Operator, attrs: Mapping[str, Any]) -> None:
    """Any word would count as true."""
    for name, parameter in inspect.signature(op.normalize or op.infer).parameters.items():
        if isinstance(parameter.default, bool) and isinstance(attrs.get(name), str):
            raise OptionError(f"--attr {name} takes true or false, not '{attrs[name]}'.")


def _local_shape(layout: Layout) -> list[int]:
    """On rank 0, which has the largest shard."""

    def local(size: Dim, count: int) -> Dim:
        return size if isinstance(size, Expr) else -(-size // count)

    counts = iter(map(layout.count, layout.axes))
    dims = [product(local(size, next(counts)) for size in sizes) for sizes in layout.factors]
    return [dim if isinstance(dim, int) else -1 for dim in dims]


@dataclass(frozen=True)
class StrategyQuery:
    op: str
    shapes: Sequence[str]
    devices: int
    strategy: str | None = None
    out_strategy: str | None = None
    attrs: Sequence[str] = ()
    strict: bool = False
    all_devices: bool = False

    def answer(self) -> list[Json]:
        if whole("--devices", self.devices) > MAX_DEVICES:
            raise OptionError(f"--devices is {self.devices}, but the limit is {MAX_DEVICES}.")
        if self.out_strategy and not self.strategy:
            raise OptionError("--out-strategy needs --strategy.")
        factoring, policy = factor_node(self._node()), Policy(self.strict, self.all_devices)
        if self.strategy is None:
            return [self._describe(each) for each in self._all(factoring, policy)]
        strategy = parse_strategy(self.strategy)
        try:
            counts = counts_of(factoring, strategy, self.devices, policy)
            return [self._describe(on_own_matrix(factoring, counts, self.devices))]
        except InvalidStrategy as error:
            widest = max(self._all(factoring, policy), key=lambda each: each.parts)
            raise StrategyError(
                f"cannot split {self.op} as {format_strategy(strategy)}: {error}\n"
                f"{format_strategy(widest.strategy)} is valid on {self.devices} devices."
            ) from error

    def _all(self, factoring: Factoring, policy: Policy) -> list[Sharding]:
        found = enumerate_counts(factoring, self.devices, policy)
        return [on_own_matrix(factoring, counts, self.devices) for counts in found]

    def _node(self) -> Node:
        """The operator on inputs of the given shapes, with the dtypes that its samples have."""
        names = {name.lower(): name for name in OPERATORS}
        op = lookup(_ALIASES.get(self.op) or names.get(self.op.lower(), self.op))
        shapes, attrs = list(map(_parse_shape, self.shapes)), dict(map(_parse_attr, self.attrs))
        if not op.samples:
            raise OptionError(f"{op.name} is not an operator that is sharded.")
        _check_flags(op, attrs)
        sample = op.samples[0]
        if "shape" in sample.attrs and "shape" not in attrs:
            # FillV2 and Range take the shape first; Reshape and Expand take it last.
            made = all(data.shape == () for data in sample.inputs)
            attrs["shape"] = shapes.pop(0 if made else -1)
            if op.name == "Reshape" and attrs["shape"].count(_DYNAMIC) == 1:  # whatever is left
                attrs["shape"] = [-1 if dim == _DYNAMIC else dim for dim in attrs["shape"]]
            shapes = shapes or [()] * (len(sample.inputs) if made else 0)
        b = Builder()
        dtypes = [data.dtype for data in sample.inputs] + ["float32"] * len(shapes)
        inputs = [b.input(f"x{i}", shape, dtypes[i]) for i, shape in enumerate(shapes)]
        return b.finish({"y": as_tuple(b.apply(op, *inputs, **attrs))[0]}).nodes[-1]

    def _describe(self, sharding: Sharding) -> Json:
        output = sharding.outputs[0]
        described = {
            "strategy": [list(counts) for counts in sharding.strategy],
            "dev_matrix": list(output.mesh),
            "input_maps": [layout.tensor_map for layout in sharding.strategy_layouts],
        }
        collective = "AllReduce" if output.pending else None
        if self.out_strategy:
            if not (wanted := parse_strategy(self.out_strategy)):
                raise OptionError("--out-strategy needs the output's counts, as in ((4,1),).")
            settled = settle(output, wanted[0])
            collective = collective if settled.splits == output.splits else "ReduceScatter"
            output = settled
        shape = {"out_map": output.tensor_map, "local_shape": _local_shape(output)}
        return described | shape | {"collective": collective}
