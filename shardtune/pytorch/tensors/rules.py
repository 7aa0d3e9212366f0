"""What PyTorch's operators do with sharded tensors.

- An elementwise operator runs on the parts. That covers the usual optimizers, fused ones included.
- A norm of whole tensors is one collective, which is what clipping needs.
- A view is a `ShardedView`.
- Any other operator gathers its operands and, if it writes to one, keeps this rank's box of the
  result. That is slow, and always right.

A plain operand may differ between ranks, as activations do, so the result is then plain too. But
a plain tensor that is written into a sharded one is taken to be equal on all ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from opgraph.errors import OptionError
from runtime.torch_backend.groups import all_gather
from shardtune.pytorch.placement import broadcast
from shardtune.pytorch.tensors.sharded import Distributed, Part, ShardedTensor, ShardedView

aten = torch.ops.aten

_KEEP_PLACEMENT = {"_to_copy", "clone", "copy", "fill", "zero"}
_KEEP_PLACEMENT |= {f"{kind}_like" for kind in ("empty", "full", "ones", "zeros")}
"""Operators that treat each element by itself, though PyTorch does not tag them as pointwise."""
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_FUSED = ("_fused_adagrad_", "_fused_adam_", "_fused_adamw_", "_fused_sgd_", _UNSCALE)

_READS_WHOLE = ContextVar("reads_whole", default=False)


@contextmanager
def reading_whole() -> Iterator[None]:
    """Within the block, whatever is computed from a parameter is a plain tensor. The module's own
    code runs in it, so that only parameters are ever gathered."""
    token = _READS_WHOLE.set(True)
    try:
        # A GPU's backward pass would run on another thread, which does not see this variable.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _READS_WHOLE.reset(token)


def _run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = _rule_of(func)(func, args, kwargs)
    return _on_wholes(func, args, kwargs) if result is NotImplemented else result


@cache
def _rule_of(func: Any) -> Callable[..., Any]:
    name = func.overloadpacket.__name__
    if name in ("detach", "alias"):
        return _alias
    if func.namespace == "c10d" and "reduce" in name:
        return _refuse_reducing
    if torch.Tag.inplace_view in func.tags:
        return _refuse
    if func._can_decompose():  # In inference mode, operators such as `reshape` arrive whole.
        return lambda func, args, kwargs: func.decompose(*args, **kwargs)
    if func.is_view:
        return _view
    if func in (aten.linalg_vector_norm.default, aten._foreach_norm.Scalar):
        return _norm
    if name in _FUSED or (name.startswith("_foreach_") and _is_elementwise(name[9:])):
        return _for_each
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    # PyTorch tags `equal` as pointwise too, but it gives one truth value.
    gives_tensor = [each.type.kind() for each in func._schema.returns] == ["TensorType"]
    return _elementwise if _is_elementwise(name) and gives_tensor and not is_random else _on_wholes


def _is_elementwise(name: str) -> bool:
    """`max` and `min` are elementwise in one overload only, so they are left to the slow rule."""
    name = name.removesuffix("_")
    packet = getattr(aten, name, None)
    tags = [getattr(packet, each).tags for each in packet.overloads()] if packet else []
    is_pointwise = any(torch.Tag.pointwise in each for each in tags)
    return name in _KEEP_PLACEMENT or (is_pointwise and name not in ("max", "min"))


@cache
def _written(func: Any) -> tuple[tuple[int, str], ...]:
    """The position and the name of each argument that the operator writes."""
    arguments = enumerate(func._schema.arguments)
    return tuple((at, x.name) for at, x in arguments if x.alias_info and x.alias_info.is_write)


def _targets(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [args[at] if at < len(args) else kwargs.get(name) for at, name in _written(func)]


def _refuse(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func is aten.set_.source_Tensor and args[0] is args[1]:
        return args[0]  # Registering a parametrization does this, as PEFT does in every call.
    raise OptionError(f"{func} would change a sharded tensor's shape. Do it before `parallelize`.")


def _refuse_reducing(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    raise OptionError(
        "a sharded tensor is one tensor for all ranks, so torch.distributed cannot reduce it. "
        "Gradients are the mean over ranks already: delete the call, and the division after it."
    )


def _alias(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(args[0], ShardedTensor):
        return ShardedTensor(args[0].part)
    return _view(func, args, kwargs)


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x, *rest = args

    def within(index: int | None, whole: torch.Tensor) -> torch.Tensor:
        views = func(x.within(whole), *rest, **kwargs)
        return views if index is None else views[index]

    shapes = within(None, x.part.values.new_empty(x.part.placement.shape, device="meta"))
    if isinstance(shapes, torch.Tensor):
        return ShardedView(x.part, shapes, partial(within, None))
    return [ShardedView(x.part, each, partial(within, n)) for n, each in enumerate(shapes)]


def _on_parts(operands: Sequence[Any], targets: Sequence[Any]) -> tuple[Part, list[Any]] | None:
    """What an elementwise operator takes in place of its operands, or None if it must gather."""
    leader = targets[0] if targets else next(x for x in operands if isinstance(x, torch.Tensor))
    if not isinstance(leader, ShardedTensor):
        return None
    for target in targets:
        if isinstance(target, ShardedTensor):
            target.part.writable()
    placement, parts = leader.part.placement, []
    for x in operands:
        if isinstance(x, ShardedTensor) and x.part.placement == placement:
            x = x.part.values
        elif isinstance(x, Distributed) or (isinstance(x, torch.Tensor) and not targets):
            return None
        elif isinstance(x, torch.Tensor) and x.ndim:
            if any(x is target for target in targets):
                return None
            x = leader.part.cut(x)
        parts.append(x)
    return leader.part, parts


def _elementwise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    targets = _targets(func, args, kwargs)
    found = _on_parts([*args, *kwargs.values()], targets)
    if found is None or (_READS_WHOLE.get() and not targets):
        return NotImplemented
    leader, parts = found
    if kwargs.get("device") not in (None, leader.values.device):
        return NotImplemented
    result = func(*parts[: len(args)], **dict(zip(kwargs, parts[len(args) :], strict=True)))
    return targets[0] if targets else ShardedTensor(leader.like(result))


def _for_each(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An elementwise operator on lists of tensors, such as a fused optimizer."""
    operands, targets = [*args, *kwargs.values()], _targets(func, args, kwargs)
    lists = [at for at, x in enumerate(operands) if isinstance(x, list | tuple) and x]
    written = [x for x in targets if isinstance(x, list | tuple) and x]
    if any(isinstance(x, Distributed) for x in operands) or (_READS_WHOLE.get() and not written):
        return NotImplemented
    leaders, rows = [], []
    for index in range(len(operands[lists[0]])):
        row = [operands[at][index] for at in lists]
        found = _on_parts(row, [each[index] for each in written])
        if found is None and any(isinstance(x, Distributed) for x in row):
            return NotImplemented
        leaders.append(found[0] if found else None)
        rows.append(found[1] if found else row)
    for at, column in zip(lists, zip(*rows, strict=True), strict=True):
        operands[at] = list(column)
    results = func(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :], strict=True)))
    world = next(leader.world for leader in leaders if leader)
    if func.overloadpacket.__name__ == _UNSCALE and world.size > 1:
        world.meet("a check for gradients that are not finite")
        dist.all_reduce(args[1], dist.ReduceOp.MAX)
    if results is None:
        return None
    pairs = zip(leaders, results, strict=True)
    return [ShardedTensor(leader.like(result)) if leader else result for leader, result in pairs]


def _norm(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The norm of the ranks' norms. Unlike a maximum over ranks, that lets no NaN get lost."""
    is_list = func is aten._foreach_norm.Scalar
    tensors, order = args[0] if is_list else [args[0]], args[1] if len(args) > 1 else 2
    has_more = any(args[2:]) or any(kwargs.values())
    if has_more or order <= 0 or _READS_WHOLE.get() or ShardedView in map(type, tensors):
        return NotImplemented
    world = next(x.part.world for x in tensors if isinstance(x, ShardedTensor))
    norms, split = [], []
    for index, x in enumerate(tensors):
        values = x.part.values if isinstance(x, ShardedTensor) else x
        if isinstance(x, ShardedTensor) and not x.part.placement.is_replicated:
            split.append(index)
            values = (
                values if x.part.placement.is_first_holder(world.rank) else values.new_zeros(())
            )
        norms.append(values)
    # A norm in half precision is rounded once, at the end, as that of a whole tensor is.
    dtypes = [x.dtype.to_real() for x in norms]
    wide = torch.float32 if all(x.is_floating_point() and x.itemsize <= 4 for x in norms) else None
    norms = list(torch._foreach_norm(norms, order, wide))
    if split:
        world.meet("the norm of sharded tensors")
        own = torch.stack([norms[index].double() for index in split])
        totals = torch.linalg.vector_norm(all_gather(own), order, dim=0)
        for index, total in zip(split, totals, strict=True):
            norms[index] = total
    norms = [norm.to(dtype) for norm, dtype in zip(norms, dtypes, strict=True)]
    return norms if is_list else norms[0]


def _on_wholes(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    written = [x for x in tree_leaves(_targets(func, args, kwargs)) if isinstance(x, Distributed)]
    for target in written:
        target.part.writable()
    wholes: dict[Part, torch.Tensor] = {}
    originals: dict[int, torch.Tensor] = {}

    def read(x: Distributed) -> torch.Tensor:
        if x.part not in wholes:
            wholes[x.part] = x.part.whole()
        plain = x.within(wholes[x.part])
        if any(x is target for target in written):
            originals[id(plain)] = x
        return plain

    args, kwargs = tree_map_only(Distributed, read, (args, kwargs))
    results = func(*args, **kwargs)
    world = next(iter(wholes)).world
    is_random = torch.Tag.nondeterministic_seeded in func.tags and world.size > 1
    if is_random and func.overloadpacket.__name__.endswith("_like") and not _READS_WHOLE.get():
        world.meet(f"{func} of a sharded tensor")
        broadcast(results, 0)  # Such noise is for that tensor, whose copies must stay equal.
    for part in dict.fromkeys(target.part for target in written):
        if is_random:
            world.meet(f"{func} on a sharded tensor")
            broadcast(wholes[part], 0)  # The ranks' generators may differ.
        if wholes[part] is not part.values:
            part.values.copy_(part.cut(wholes[part]))
    return tree_map_only(torch.Tensor, lambda x: originals.get(id(x), x), results)


Distributed.rules = staticmethod(_run)
