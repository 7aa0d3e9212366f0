"""The record that defines an operator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import numpy as np

from opgraph.ir.box import Box, Rows
from opgraph.ir.dims import Shape, evaluate
from opgraph.ir.dtypes import is_float
from opgraph.ir.graph import Graph, Guard, Node, Type, Value
from opgraph.ops.rule import Rule


class Work(NamedTuple):
    """What one call of a kernel costs."""

    flops: float = 0.0
    """Floating-point operations in matrix products."""
    streamed: float = 0.0
    """Bytes that a plain copy or addition would get through in the remaining time."""


def nbytes(value: Value) -> int:
    """The bytes of a value whose sizes are bound."""
    return evaluate(value.size, {}) * value.dtype.itemsize


def touched_bytes(node: Node) -> int:
    return sum(map(nbytes, node.inputs + node.outputs))


def streaming(effort: float = 1.0) -> Callable[[Node], Work]:
    """Work of `effort` times that of reading every input and writing every output."""
    return lambda node: Work(streamed=effort * touched_bytes(node))


def no_work(node: Node) -> Work:
    return Work()


class Matrices(NamedTuple):
    """What a product multiplies: `batch` times [m, k] by [k, n]."""

    batch: int
    m: int
    k: int
    n: int
    row_lengths: tuple[int, ...] = ()
    """Of the matrices as they are stored. A GPU is fast only if each row is aligned."""


def _plain_work(node: Node) -> Work:
    batch, m, k, n, _ = node.op.product(node) if node.op.product else Matrices(0, 0, 0, 0)
    return Work(2.0 * batch * m * k * n, touched_bytes(node))


GpuKernel = Literal["plain", "lookup", "rearrangement", "attention", "attention gradient"]


class Precision(Enum):
    """In which type an operator reads and writes its floats under mixed precision."""

    OPERANDS = auto()
    """That of its operands. Where they differ, the activations decide."""
    LOW = auto()
    """bfloat16: matrix products, which accelerators run much faster in it."""
    HIGH = auto()
    """float32: statistics and losses."""
    EXACT = auto()
    """Like OPERANDS, but a small change of an operand is a large change of the result. So angles
    and positions are kept in float32 all the way to it."""


class Data(NamedTuple):
    """Describes sample values: uniform in [low, high)."""

    shape: tuple[int, ...]
    low: float = -2.0
    high: float = 2.0
    dtype: str = "float32"

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        values = np.asarray(rng.uniform(self.low, self.high, self.shape))
        exact = values if is_float(self.dtype) else np.floor(values)
        return np.asarray(exact, self.dtype)


def positive(*shape: int) -> Data:
    return Data(shape, 0.5, 2.0)


def flags(*shape: int) -> Data:
    return Data(shape, 0, 2, "bool")


def indices(*shape: int, below: int) -> Data:
    return Data(shape, -below, below, "int64")


class Sample:
    """Inputs and attributes on which generic tests try an operator. A tuple is a shape."""

    def __init__(self, *inputs: Data | tuple[int, ...], **attrs: Any) -> None:
        self.inputs = [each if isinstance(each, Data) else Data(each) for each in inputs]
        self.attrs = attrs


class Sliding(NamedTuple):
    """How an operator with one output runs when its rule's sliding factor is split."""

    axis: Callable[[Node], int | None]
    """The factor's axis, in the first input and in every other operand that has it."""
    reach: Callable[[Node, int, Sequence[Rows]], tuple[Mapping[int, Rows], Mapping[str, Any]]]
    """Given the node, the axis and a device's rows of each input and of the output: the rows of
    those operands, by position, for which its kernel takes others, and its own attributes."""


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    """Everything that is known of one operator. It runs by `kernel`, `view` or `expansion`.

    Unless noted, a function here is called as `function(*inputs, **attrs)`.
    """

    name: str
    infer: Callable[..., Type | Sequence[Type]]
    """The type rule. It raises ModelError for operands that do not fit."""
    rule: Callable[..., Rule] | None = None
    """The factor rule. Without one the operator only runs replicated."""
    kernel: Callable[..., Any] | None = None
    """Writes the result to `out=`, as a ufunc does. Inputs may be empty or strided."""
    view: Callable[..., Any] | None = None
    """Returns the result's elements in order, in any shape, without copying an input's."""
    expansion: Callable[..., Any] | None = None
    """Builds a composite from primitives, on Tensors."""
    expansion_items: tuple[int, ...] | None = None
    """Which of the expansion's results is each output of the node, if not the same in order."""
    normalize: Callable[..., dict[str, Any]] | None = None
    """Fills in default attributes and gives each its one canonical form."""
    localize: Callable[[Mapping[str, Any], Sequence[Box], Sequence[Box]], dict] | None = None
    """The attributes that differ for a shard, given the boxes of its inputs and outputs."""
    sliding: Sliding | None = None
    gradient: Callable[..., Any] | None = None
    """`gradient(g, y, *inputs, **attrs)` on Tensors: a gradient or None per input, which may
    still have a broadcast shape. With several outputs `g` and `y` are tuples."""
    work: Callable[[Node], Work] = _plain_work
    """Called on a node whose shapes are local and bound, as is `product`."""
    product: Callable[[Node], Matrices] | None = None
    """Makes it a product, whose time goes into multiplying matrices. Mixed precision runs products
    in bfloat16, a GPU prices them by these sizes, and other operators are cheap to recompute."""
    gpu_kernel: GpuKernel = "plain"
    """How a GPU runs it. A lookup reads only the rows that it picks, and a rearrangement works out
    an address for each element."""
    gpu_passes: float | None = None
    """How many times longer than one pass over its operands and results its GPU kernel takes, if
    that was measured. `experiments/accuracy/fit_gpu.py` fits these."""
    guards: Callable[[Graph, Node], Iterator[Guard]] | None = None
    """What a node needs of dynamic sizes, which `infer` can only check on numbers."""
    index_bounds: Callable[..., Mapping[int, Shape]] | None = None
    """For each operand that holds indices, by position: the sizes of the axes that it indexes."""
    keeps_indices: bool = False
    """Like a view, it hands integers on unchanged, so its operands share its result's bounds."""
    magnitude: Literal["any", "at most one", "of its operand"] = "any"
    """What is known of the absolute values in its result."""
    broadcasts: bool = False
    """It repeats its operand, so in PyTorch many elements of its result share their memory."""
    blockwise: bool = False
    """Elementwise, or along `axis` or `axes`, which it keeps: it can run a block at a time."""
    stays_whole: bool = False
    """The `expand` pass leaves it alone, since its expansion would offer no other split."""
    precision: Precision = Precision.OPERANDS
    float32_operands: tuple[int, ...] = ()
    """The positions of statistics, which are float32 even if the other operands are bfloat16."""
    copies: bool = False
    """Its kernel moves elements and does no arithmetic, so it takes bfloat16 arrays as they are.
    Every other kernel is given float32 in their place."""
    samples: Sequence[Sample] = ()

    def __post_init__(self) -> None:
        if self.product and self.precision is Precision.OPERANDS:
            object.__setattr__(self, "precision", Precision.LOW)

    def __repr__(self) -> str:
        return self.name

    @property
    def is_attention(self) -> bool:
        return self.gpu_kernel in ("attention", "attention gradient")

    def output_types(self, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> tuple[Type, ...]:
        types = self.infer(*inputs, **attrs)
        return (types,) if isinstance(types, Type) else tuple(types)
