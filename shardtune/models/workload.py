"""What a search works on: the graph of one step, and sample data for it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from opgraph.build.rewrite import without_dead_code
from opgraph.errors import InputError, ModelError, OptionError
from opgraph.evaluation.evaluate import Arrays
from opgraph.evaluation.imbalance import ASSUMED, measured_imbalance
from opgraph.evaluation.inputs import (
    bind_sizes,
    check_names,
    conform,
    index_bound,
    make_up,
    size_names,
)
from opgraph.frontends.builtin import SWITCHES
from opgraph.frontends.dynamic_first import prefer_dynamic
from opgraph.ir.dims import Sizes, concrete, symbol_name
from opgraph.ir.graph import Graph
from opgraph.ir.sources import Seeded
from opgraph.names import matching, some_of
from opgraph.ops.losses import IGNORED
from opgraph.structure.repeats import SHORTENED_FROM, Layers, Repeats
from opgraph.training.selection import trained_weights, with_unfrozen
from opgraph.training.step import LABELS, Training, predictions
from passes.graph.fuse_attention import is_striped
from passes.variants import StepVariants
from shardtune.common.quantities import format_bytes
from shardtune.models.memory_needs import bytes_of, check_driver_can_hold
from shardtune.models.model_kinds import Model, OnnxModel
from shardtune.options.settings import Settings
from shardtune.options.values import whole
from strategy.cost.hardware import MAX_NODES
from strategy.plan import Rewrites, Variant
from strategy.space.recipes import expert_counts

_QUICK_TO_COMPILE = 1000
"""Nodes of a model, with which its training step takes about a second."""
_MOST_BYTES = 1 << 58
"""Of all a step's tensors. Sums of sizes then fit 64 bits, with room for copies."""


@dataclass(frozen=True)
class Workload:
    imported: Graph
    """The model as it was read, before any pass."""
    variants: StepVariants
    step: Graph
    """The plain variant: with no optional pass, and the whole batch at once."""
    training: Training | None
    sizes: Mapping[str, int]
    """Every size of the model, static or dynamic."""
    dynamic: tuple[str, ...]
    """The names of those that are dynamic."""
    inputs: Arrays | None
    """None if plans are only predicted."""
    inputs_digest: str | None
    """None if the data is made up."""
    repeats: Repeats = field(default_factory=Repeats)
    shortened: StepVariants | None = None
    """Of the model without the layers that repeat others, if it is planned that way. If plans are
    only predicted, `variants` and `step` are those of this model too."""
    imbalance: float = 1.0
    """What plans assume of expert parallelism. See `opgraph/evaluation/imbalance.py`."""


def accept(graph: Graph, given: Mapping[str, ArrayLike], training: Training | None) -> Arrays:
    """Data for a step, checked. Labels that the step does not need are passed over."""
    wanted = {value.name for value in graph.inputs}
    arrays = conform(graph, {k: v for k, v in given.items() if k != LABELS or k in wanted})
    if training and training.loss in ("cross-entropy", "causal-lm"):
        _check_labels(arrays[LABELS], index_bound(graph, graph.values[LABELS]) or 0, training.loss)
    return arrays


def _check_labels(labels: np.ndarray, classes: int, loss: str) -> None:
    wrong = labels[(labels != IGNORED) & ((labels < 0) | (labels >= classes))]
    if wrong.size:
        raise InputError(
            f"'{LABELS}' holds {wrong[0]}, but the classes are 0 to {classes - 1}. "
            f"Only {IGNORED} marks a row to ignore."
        )
    if np.all((labels[..., 1:] if loss == "causal-lm" else labels) == IGNORED):
        raise InputError(f"'{LABELS}' leaves no row to predict, so there is no loss.")


def with_class_axis(training: Training, model: Graph, labels: tuple[int, ...] | None) -> Training:
    """Classes are on the output's last axis, unless the shape of the `labels` fits only PyTorch's
    convention of [batch, classes, ...]. If it may fit both, the user must say which."""
    output = predictions(model, training)
    shape = concrete(output.shape, model.sizes)
    if training.loss != "cross-entropy" or len(shape) < 3:
        return training
    if len(set(shape[1:])) > 1:
        fits_axis_1 = labels == (shape[0], *shape[2:])
        return replace(training, class_axis=1) if fits_axis_1 else training
    if training.class_axis is not None:
        return training
    fixed = [axis for axis in (1, -1) if isinstance(output.shape[axis], int)]
    if len(fixed) == 1:  # The number of classes is never a dynamic size.
        return replace(training, class_axis=fixed[0])
    raise OptionError(
        f"the output has shape {list(shape)}, so its classes may be on axis 1, as PyTorch has "
        "them, or on the last axis. Say which, with --class-axis 1 or --class-axis -1."
    )


def _sizes(
    model: Model, settings: Settings, given: Mapping[str, ArrayLike] | None
) -> dict[str, int]:
    for name, size in model.sizes.items():
        whole(f"--dim {name}", size, least=0 if name in SWITCHES else 1)
    inputs = model.inputs
    symbols = size_names(inputs)
    known = list(dict.fromkeys([*symbols, *model.sizes]))
    if unknown := settings.dims.keys() - set(known):
        name = min(unknown)
        raise OptionError(
            f"--dim {name}: the model's sizes are {some_of(known, 12) or 'all fixed'}."
        )
    if unknown := set(settings.dynamic or ()) - set(symbols):
        name, can = min(unknown), some_of(symbols) or "none"
        raise OptionError(f"--dynamic {name}: the sizes that can be dynamic are {can}.")
    sizes = {**model.sizes, **settings.dims}
    if given is not None:
        wanted = {value.name for value in inputs}
        arrays = {k: np.asarray(v) for k, v in given.items() if k != LABELS or k in wanted}
        check_names(inputs, arrays)
        for name, size in bind_sizes(inputs, arrays).items():
            if settings.dims.get(name, size) != size:
                raise InputError(
                    f"--dim says that {name} is {sizes[name]}, but the inputs have {size}."
                )
            sizes[name] = size
    if unbound := [name for name in symbols if name not in sizes]:
        flags = " ".join(f"--dim {name}=SIZE" for name in unbound)
        raise InputError(f"the size of {some_of(unbound)} is not bound. Give --inputs, or {flags}.")
    for name in (name for name in symbols if sizes[name] == 0):
        # One empty input has a use: a decoder's cache is empty at the first token.
        if all(0 in concrete(value.shape, sizes) for value in inputs):
            raise InputError(
                f"the size '{name}' is 0, which leaves every input empty. Give it at least 1, "
                f"in --inputs or --dim {name}."
            )
        if name in (settings.dynamic or ()) and not isinstance(model, OnnxModel):
            raise InputError(
                f"the size '{name}' is 0, but a dynamic size is at least 1. Drop --dynamic {name}, "
                "or give a larger sample."
            )
    return sizes


def _digest(arrays: Arrays) -> str:
    hashes = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        hashes.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return hashes.hexdigest()


def for_inference(model: Graph) -> Graph:
    """Only training changes the weights that a model stores, such as its running statistics.
    State that the graph makes for itself, such as dropout's step counter, still advances."""
    updates = {
        name: value
        for name, value in model.updates.items()
        if isinstance(model.weights[name].source, Seeded)
    }
    return without_dead_code(replace(model, updates=updates))


def _check_training(model: Model, graph: Graph, training: Training) -> None:
    read = {
        v.name for node in graph.needed_for([predictions(graph, training)]) for v in node.inputs
    }
    trained = trained_weights(graph, training.freeze, training.unfreeze)
    model.check_training(graph, trained & read, training)


def shortened(
    model: Graph, training: Training | None, settings: Settings
) -> tuple[Repeats, StepVariants | None]:
    """A deep model without the layers that repeat others. Pins and frozen weights may set some
    layers apart."""
    layers, names = Layers(model), [node.name for node in model.nodes]
    chunks = (settings.stages or 1) * (2 if settings.schedule == "interleaved" else 1)
    # A fused attention is named after the module of its softmax.
    fused = {f"{n.origin.scope}.Attention": n.name for n in model.nodes if n.op.name == "Softmax"}
    pinned = {
        pattern: matching(names, pattern) or [fused[name] for name in matching([*fused], pattern)]
        for pattern in settings.pins
    }
    # A pattern that matches nothing yet means gradients or updates, of layers that are not known.
    if len(layers.names) < max(SHORTENED_FROM, chunks) or not all(pinned.values()):
        return Repeats(), None
    if settings.predict_only and len(names) < _QUICK_TO_COMPILE:
        weights = (weight.value for weight in model.weights.values())
        if bytes_of(model, weights) < len(layers.names) * Rewrites().bucket_bytes:
            return Repeats(), None  # Fused collectives would span more layers than a few can show.
    marks: dict[str, tuple[str, ...]] = {}
    for pattern, found in pinned.items():
        marks |= {name: (*marks.get(name, ()), pattern) for name in found}
    trained = trained_weights(model, training.freeze, training.unfreeze) if training else set()
    repeats = layers.repeats(trained, marks)
    if not repeats:
        return repeats, None
    short = layers.shortened(repeats)
    if training:  # The patterns may match only layers that are gone.
        kept = {k: replace(w, trainable=k in trained) for k, w in short.weights.items()}
        short, training = replace(short, weights=kept), replace(training, freeze=(), unfreeze=())
    return repeats, StepVariants(short, training, settings.dtype)


def _dynamic_by_default(model: Model, settings: Settings, sizes: Sizes) -> list[str]:
    """All sizes of a PyTorch model's inputs, but for those whose value the plan has to know.

    Other frameworks and tiled formats need parts that are equal, and so does the balanced split of
    a very long causal attention.
    """
    if model.state_dict is None or settings.is_for_placements or settings.device_profile != "cpu":
        return []
    lengths = {symbol_name(dim) for value in model.inputs for dim in value.shape[1:]}
    striped = {name for name in lengths if name and is_striped(sizes[name])}
    return [name for name in size_names(model.inputs) if name not in striped]


def _imported(
    model: Model,
    settings: Settings,
    given: Mapping[str, ArrayLike] | None,
    static: Sizes,
    dynamic: Sizes,
) -> Workload:
    """The workload with these sizes dynamic, still without its data."""
    imported, training = model.graph(static, dynamic), settings.training
    if len(imported.nodes) > MAX_NODES:
        raise ModelError(
            f"the model has {len(imported.nodes)} operators; the limit is {MAX_NODES}."
        )
    if not training:
        imported = for_inference(imported)
    else:
        _check_training(model, imported, training)
        labels = np.shape(given[LABELS]) if given is not None and LABELS in given else None
        training = with_class_axis(training, imported, labels)
    repeats, short = shortened(imported, training, settings)
    variants = (
        short
        if short and settings.predict_only
        else StepVariants(imported, training, settings.dtype)
    )
    step = variants.graph(Variant())
    variants.graph(Variant(micro_batches=settings.micro_batches or 1))  # refuses a bad count
    sizes = {**static, **dynamic}
    return Workload(
        imported, variants, step, training, sizes, tuple(dynamic), None, None, repeats, short
    )


def make_workload(
    model: Model, settings: Settings, given: Mapping[str, ArrayLike] | None
) -> Workload:
    sizes = _sizes(model, settings, given)
    if sizes.get("layers", 0) > MAX_NODES // 200 and model.loss:
        raise OptionError(f"--dim layers: the limit is {MAX_NODES // 200}.")
    if settings.training and settings.training.unfreeze and isinstance(model, OnnxModel):
        model = model.with_roles(with_unfrozen(model.roles, settings.training.unfreeze))
    importing = partial(_imported, model, settings, given)
    if settings.dynamic is None:
        workload = prefer_dynamic(importing, sizes, _dynamic_by_default(model, settings, sizes))
    else:
        static = {name: size for name, size in sizes.items() if name not in settings.dynamic}
        workload = importing(static, {name: sizes[name] for name in settings.dynamic})
    step, training = workload.step, workload.training
    inputs = None if given is None else accept(step, given, training)
    digest = None if inputs is None else _digest(inputs)
    for name, array in (inputs or {}).items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise InputError(f"input '{name}' holds NaN, so results could not be checked.")
    if not settings.predict_only:
        check_driver_can_hold(step)
        inputs = inputs or make_up(step)
    elif (total := bytes_of(step, step.values.values())) > _MOST_BYTES:
        raise OptionError(
            f"the model's tensors take {format_bytes(total)}; the limit is "
            f"{format_bytes(_MOST_BYTES)}. Use smaller sizes."
        )
    imbalance = _imbalance(workload.imported, settings, inputs)
    return replace(workload, sizes=sizes, inputs=inputs, inputs_digest=digest, imbalance=imbalance)


def _imbalance(model: Graph, settings: Settings, inputs: Arrays | None) -> float:
    if not expert_counts(model):
        return 1.0
    if settings.imbalance or settings.predict_only or inputs is None:
        return settings.imbalance or ASSUMED
    return measured_imbalance(model, inputs, settings.devices)
