"""Compares the importer with PyTorch on the samples of PyTorch's own database of operators."""

import random
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from opgraph.errors import Error
from opgraph.frontends.torch.draws import random_calls
from tests.support.torch_calls import (
    Call,
    differences,
    graphs_of,
    in_pytorch,
    on_numpy,
    on_torch,
    quiet,
)

OPERATORS = {op.full_name: op for op in op_db if "empty" not in op.name}
"""The values of an empty tensor are undefined."""

REFUSED = {
    "argwhere",
    "bincount",
    "chalf",
    "combinations",
    "corrcoef",
    "cov",
    "linalg.lstsq",
    "linalg.lstsq.grad_oriented",
    "masked_select",
    "narrow",
    "nn.functional.gaussian_nll_loss",
    "nn.functional.linear_cross_entropy.chunked",
    "nn.functional.linear_cross_entropy.chunked_none",
    "nn.functional.one_hot",
    "nonzero",
    "repeat_interleave",
    "tensor_split",
    "unique",
    "unique_consecutive",
}
"""On some samples. Most of these take a size from their data, or branch on it."""
DIFFERING = dict.fromkeys(("msort", "topk"), "PyTorch leaves ties unordered")

_EDGES = (0.0, 0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -3.0, 20.0, -100.0)
_LARGEST = 20_000
"""Elements of an operand."""


class Verdict(NamedTuple):
    kind: str
    """converted, called (it agrees, with a call into PyTorch), refused, differs or skipped."""
    samples: int = 0
    notes: tuple = ()


class _NoDraws(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if random_calls(func, args, kwargs or {}):
            raise RuntimeError("random operators have tests of their own")
        return func(*args, **(kwargs or {}))


def _call(op, sample):
    leaves, form = tree_flatten((sample.input, tuple(sample.args), sample.kwargs))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*operands):
        given = dict(zip(places, operands, strict=True))
        first, args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], form)
        return op.op(first, *args, **kwargs)

    return Call(function, [leaves[index] for index in places])


def _at_edges(call, rng):
    """The same call on zeros, ties, bounds and values that saturate."""

    def edges(x):
        if not x.is_floating_point():
            return x
        values = torch.tensor(rng.choices(_EDGES, k=x.numel()), dtype=x.dtype)
        return values.reshape(x.shape).requires_grad_(x.requires_grad)

    return call._replace(operands=[edges(x) for x in call.operands])


def _is_plain(x):
    return x.layout == torch.strided and not x.is_complex() and x.numel() <= _LARGEST


def _samples(op, dtype, count, rng):
    if dtype not in op.supported_dtypes("cpu"):
        return []
    trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    calls = (_call(op, x) for x in op.sample_inputs("cpu", dtype, requires_grad=trains))
    plain = [call for call in calls if all(map(_is_plain, call.operands))]
    return rng.sample(plain, min(count, len(plain)))


def _wanted(name, count, seed):
    """Calls of an operator, each with what PyTorch gives. Those on which it raises are left out."""
    op, rng, wanted = OPERATORS[name], random.Random(f"{name} {seed}"), []
    calls = _samples(op, torch.float32, count, rng)
    edges = [_at_edges(call, rng) for call in (calls * count)[: count // 2]]
    exact = [x for d in (torch.int64, torch.bool) for x in _samples(op, d, count // 4, rng)]
    for call in calls + edges + exact:
        with suppress(Exception):
            with _NoDraws():
                call.results(call.copies())
            # Outside that mode, under which PyTorch leaves out some of its checks.
            wanted.append((call, in_pytorch(call)))
    return [(call, want) for call, want in wanted if "result 0" in want]


def compare(names, count, seed=0):
    """A verdict on each operator, from up to `count` samples in float32, half as many with values
    at the edges, and a quarter as many in each of int64 and bool."""
    with quiet(), torch.random.fork_rng():
        wanted = [_wanted(name, count, seed) for name in names]
        graphs = iter(graphs_of(*([call for call, _ in pairs] for pairs in wanted)))
        found = [[_judge(*pair, next(graphs)) for pair in pairs] for pairs in wanted]
    return dict(zip(names, map(_worst, found), strict=True))


def _worst(verdicts):
    kinds = ("differs", "refused", "called", "converted")
    worst = min((each.kind for each in verdicts), key=kinds.index, default="skipped")
    notes = tuple(note for each in verdicts if each.kind == worst for note in each.notes)
    return Verdict(worst, len(verdicts), notes)


def _judge(call, want, graph):
    operands = ", ".join(f"{x.dtype}{list(x.shape)}" for x in call.operands).replace("torch.", "")
    if isinstance(graph, Error):
        return Verdict("refused", 1, (f"({operands}): {graph}",))
    for run in (on_numpy, on_torch):
        try:
            notes = differences(run(graph), want)
        except Exception as error:
            notes = [repr(error)]
        if notes:
            return Verdict("differs", 1, tuple(f"({operands}) {run.__name__}: {n}" for n in notes))
    calls = any(node.op.name == "TorchCall" for node in graph.nodes)
    return Verdict("called" if calls else "converted", 1)
