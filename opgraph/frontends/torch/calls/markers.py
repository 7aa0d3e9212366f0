"""Operators that exist only in an exported program, and notes on its nodes.

Tracing adds them for the importer. They never run, so each has only a rule for its results' shapes.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from opgraph.frontends.torch.capture.refusals import INTERNAL

_LIBRARY = torch.library.Library("shardtune", "DEF")
_LINE = "line"
_NODES = 16
"""At most how many nodes one call of a function of PyTorch adds, from its data-dependent one on."""
_TRACING = str(Path(__file__).parents[1] / "forward" / "calling.py")


def _marker(schema: str, results: Callable[..., Any] | None = None) -> Any:
    name = _LIBRARY.define(schema)
    op = getattr(torch.ops.shardtune, name).default
    torch.library.register_fake(op, results or (lambda *arguments: None), lib=_LIBRARY)
    if results is None:
        fx.node.has_side_effect(op)
    else:  # so that its results require a gradient if its operands do
        torch.library.register_autograd(op, lambda *arguments: None, lib=_LIBRARY)
    return op


FUNCTION = _marker(
    "function(int number, Tensor[] results, Tensor[] operands) -> Tensor[]",
    lambda number, results, operands: [torch.empty_like(y) for y in results],
)
"""The results of an autograd Function. The operands' gradients are those of BACKWARD `number`."""
HOOK = _marker("hook(int number, Tensor x) -> ()")
"""The gradient of `x` passes through BACKWARD `number`."""
COTANGENT = _marker(
    "cotangent(int number, int index, Tensor like) -> Tensor",
    lambda number, index, like: torch.empty_like(like),
)
"""Stands for one of the gradients that BACKWARD `number` is given."""
BACKWARD = _marker("backward(int number, Tensor?[] gradients, str refusal) -> ()")
"""What a backward gives for each operand or, if it could not be traced, why not."""
CTC_LOSS = _marker(
    "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
    "int blank, int reduction, bool zero_infinity) -> Tensor",
    lambda log_probs, *others: log_probs.new_empty(log_probs.shape[1]),
)


def _class_loss(scores: torch.Tensor, target: Any, weight: Any, reduction: int, *rest: Any) -> Any:
    return scores.new_empty(() if reduction else (scores.shape[0], *scores.shape[2:]))


_CLASS_LOSS = "Tensor self, Tensor target, Tensor? weight, int reduction, int ignore_index"
CROSS_ENTROPY = _marker(
    f"cross_entropy({_CLASS_LOSS}, float label_smoothing) -> Tensor", _class_loss
)
NLL_LOSS = _marker(f"nll_loss({_CLASS_LOSS}) -> Tensor", _class_loss)

_OF_EXPERTS = "(Tensor x, Tensor weights, Tensor ids, bool transposed) -> Tensor"
DISPATCH = _marker(
    f"dispatch{_OF_EXPERTS}",
    lambda x, w, ids, transposed: x.new_empty(ids.numel(), w.shape[1 if transposed else 2]),
)
COMBINE = _marker(
    f"combine{_OF_EXPERTS}",
    lambda h, w, ids, transposed: h.new_empty(ids.shape[0], w.shape[1 if transposed else 2]),
)
PICK_SHARES = _marker(
    "pick_shares(Tensor picks, Tensor tokens) -> Tensor", lambda picks, _: torch.empty_like(picks)
)
"""These three are the graph's operators of the same names."""

STANDS_FOR = {
    CTC_LOSS: torch.ops.aten.ctc_loss.Tensor,
    CROSS_ENTROPY: torch.ops.aten.cross_entropy_loss.default,
    NLL_LOSS: torch.ops.aten.nll_loss_nd.default,
}
"""The importer converts each of these markers as the operator with the same arguments."""
MARKERS = frozenset({FUNCTION, HOOK, COTANGENT, BACKWARD, *STANDS_FOR})


def traced_graph() -> fx.Graph:
    """The graph that export is making."""
    mode = get_proxy_mode()
    assert mode is not None
    return mode.tracer.graph


def depends_on_data(value: Any) -> bool:
    """Whether a traced number, or the shape of a traced tensor, depends on a tensor's values."""
    numbers = (n for x in tree_leaves(value) for n in getattr(x, "shape", (x,)))
    symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
    return any(isinstance(n, symbolic) and free_unbacked_symbols(n) for n in numbers)


def users_lines(frames: traceback.StackSummary) -> str:
    """The two innermost lines that are neither PyTorch's nor ours."""
    own = (frame for frame in reversed(frames) if not frame.filename.startswith(INTERNAL))
    return "".join(
        f"\n  at {Path(frame.filename).name}:{frame.lineno}: {frame.line}"
        for frame in islice(own, 2)
    )


def note_line() -> None:
    """Note the model's current line on the assertions and data-dependent nodes that it added."""
    if get_proxy_mode() is None:  # the call is not traced
        return
    frames = takewhile(
        lambda each: each[0].f_code.co_filename != _TRACING, traceback.walk_stack(sys._getframe())
    )
    line = users_lines(traceback.StackSummary.extract(reversed(list(frames))))
    for node in islice(reversed(traced_graph().nodes), _NODES):
        notes = node.meta.get("custom", {})
        is_assertion = node.target is torch.ops.aten._assert_async.msg
        if _LINE not in notes and (is_assertion or depends_on_data(node.meta.get("val"))):
            node.meta["custom"] = {**notes, _LINE: line}


def line_of(node: fx.Node) -> str:
    """The line that was noted on the node, or on a data-dependent value that it reads."""
    if _LINE in node.meta.get("custom", {}):
        return node.meta["custom"][_LINE]
    sources = (each for each in node.all_input_nodes if depends_on_data(each.meta.get("val")))
    return next(filter(None, map(line_of, sources)), "")
