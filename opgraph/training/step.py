"""Turns a model into one whole training step: forward, loss, backward and update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from opgraph.build.rewrite import Rewriter, as_tuple, without_dead_code
from opgraph.errors import OptionError
from opgraph.ir.dims import Shape
from opgraph.ir.graph import Graph, Origin, Phase, Value, written_name
from opgraph.ir.tensor import Tensor
from opgraph.names import some_of
from opgraph.ops.losses import IGNORED
from opgraph.training.autodiff import gradients, without_own_gradients
from opgraph.training.selection import trained_weights

LABELS = "labels"
LOSS = "loss"
COTANGENT, GRADIENT = "cotangent/", "gradient/"
"""Prefixes of the input that holds an output's cotangent, and of an input's gradient."""

# PyTorch's defaults, but for momentum, which it leaves at 0.
_MOMENTUM = 0.9
_BETAS = (0.9, 0.999)
_EPSILON = 1e-8
_WEIGHT_DECAY = 0.01


@dataclass(frozen=True)
class Training:
    """How a model is trained: its loss, its optimizer, and which of its weights."""

    loss: str | None = None
    """None if the chosen output is the loss itself."""
    loss_output: str | None = None
    optimizer: str = "sgd"
    lr: float = 0.01
    freeze: tuple[str, ...] = ()
    unfreeze: tuple[str, ...] = ()
    class_axis: int | None = None
    """The output's axis of classes, for cross-entropy: 1, or else the last."""
    keep_outputs: tuple[str, ...] = ()
    """What the step gives besides the loss: outputs of the model, and gradients of its inputs."""

    @property
    def usual_weight_decay(self) -> float:
        return _WEIGHT_DECAY if self.optimizer == "adamw" else 0.0


def training_step(model: Graph, training: Training) -> Graph:
    """The step's output is the loss, its updates are the model's own, the trained weights and the
    optimizer's state, and it has the gradients under the names of their weights.

    If the model itself writes to a trained weight, the step also keeps that value: see
    `written_name`."""
    kept = training.keep_outputs
    inputs = {name.removeprefix(GRADIENT) for name in kept if is_input_gradient(name)}
    has_weights = not inputs or any(weight.trainable for weight in model.weights.values())
    trained = trained_weights(model, training.freeze, training.unfreeze) if has_weights else set()
    b, loss = _with_loss(model, training)
    optimizer = Optimizer(b, training)
    if unknown := [name for name in kept if not (name in model.outputs or is_input_gradient(name))]:
        raise OptionError(f"--keep-output '{unknown[0]}' is not among {some_of([*model.outputs])}.")
    outputs = {name: model.outputs[name] for name in kept if name in model.outputs}
    by_weight, written = {}, {}
    for name, gradient in gradients(b, b.result().nodes, loss, trained | inputs):
        if name in inputs:
            outputs[GRADIENT + name] = gradient.value
            continue
        by_weight[name] = gradient.value
        scope = model.consumers[name][0].origin.scope
        with b.naming(f"{name}.update", Origin(scope, phase=Phase.UPDATE)):
            start = Tensor(b, model.updates.get(name, model.weights[name].value))
            if name in model.updates:
                b.state(written_name(name), start.shape, start.dtype, 0.0)
                written[written_name(name)] = start.value
            optimizer.update(Tensor(b, model.weights[name].value), gradient, start=start)
    if not by_weight and not inputs:
        raise OptionError("there is nothing to train: the loss depends on no trainable weight.")
    updates = {**model.updates, **written, **optimizer.updates}
    step = b.result(outputs={**outputs, LOSS: loss.value}, updates=updates, gradients=by_weight)
    weights = {name: replace(w, trainable=name in by_weight) for name, w in step.weights.items()}
    return without_own_gradients(without_dead_code(replace(step, weights=weights)))


def is_input_gradient(output: str) -> bool:
    return output.startswith(GRADIENT)


def with_loss(model: Graph, training: Training) -> Graph:
    """The model with the training's loss as its one output."""
    b, loss = _with_loss(model, training)
    return b.result(outputs={LOSS: loss.value})


def with_cotangents(model: Graph, outputs: Sequence[str]) -> Graph:
    """The model with an input for the cotangent of each of these outputs, and one more output,
    named `COTANGENT`: the sum of their products. Its gradient is that of any loss which has those
    cotangents, wherever that loss is computed."""
    b = _copy_of(model)
    with b.naming(COTANGENT, Origin(COTANGENT)):
        tensors = {name: Tensor(b, model.outputs[name]) for name in outputs}
        products = [y * b.input(COTANGENT + name, y.shape, y.dtype) for name, y in tensors.items()]
        terms = [(each.sum() if each.rank else each).reshape(()) for each in products]
        total = sum((term.cast(terms[0].dtype) for term in terms[1:]), terms[0])
    return b.result(outputs={**model.outputs, COTANGENT: total.value})


def with_stand_in_loss(model: Graph, output: str) -> Graph:
    """The model with a cheap loss of this output, so that its training can be priced."""
    b = _copy_of(model)
    with b.naming(LOSS, Origin(LOSS)):
        y = Tensor(b, model.outputs[output])
        loss = (y * y).mean().reshape(())
    return b.result(outputs={**model.outputs, LOSS: loss.value})


def _copy_of(model: Graph) -> Rewriter:
    b = Rewriter(model)
    for node in model.nodes:
        b.keep(node)
    return b


def _with_loss(model: Graph, training: Training) -> tuple[Rewriter, Tensor]:
    b = _copy_of(model)
    with b.naming(LOSS, Origin(LOSS)):
        return b, _loss(b, Tensor(b, predictions(model, training)), training)


def predictions(model: Graph, training: Training) -> Value:
    """The output from which the loss is computed."""
    names = list(model.outputs)
    name = training.loss_output or names[0]
    others = [each for each in names[1:] if each not in training.keep_outputs]
    if name not in names or (others and not training.loss_output):
        raise OptionError(f"--loss-output must name one of the outputs {some_of(names)}.")
    if not model.outputs[name].is_float:
        raise OptionError(f"output '{name}' is {model.outputs[name].dtype}, so it has no gradient.")
    return model.outputs[name]


def _loss(b: Rewriter, y: Tensor, training: Training) -> Tensor:
    kind = training.loss
    if kind is None:
        if y.value.size != 1:
            raise OptionError(
                f"the output is {y.value.type}, not a scalar loss. "
                "Choose one with --loss mse, cross-entropy or causal-lm."
            )
        return y.reshape(())
    if LABELS in b.graph.values:
        raise OptionError(
            f"the model already has a value named '{LABELS}'. If it computes its own loss, "
            "leave --loss out and name that output with --loss-output."
        )
    if kind == "mse":
        return y.apply("SquaredError", b.input(LABELS, y.shape, y.dtype)).mean().reshape(())
    if y.rank < (least := 2 if kind == "causal-lm" else 1):
        raise OptionError(f"--loss {kind} needs an output of rank {least} or more.")
    if training.class_axis == 1 and y.rank > 2:
        y = y.transpose([0, *range(2, y.rank), 1])
    labels = b.input(LABELS, y.shape[:-1], "int64")
    if kind == "causal-lm":  # shifting the labels spares a copy of the logits
        following = labels.apply("Slice", axis=-1, start=1, count=labels.shape[-1] - 1)
        last = b.constant(IGNORED, "int64").expand((*labels.shape[:-1], 1))
        labels = following.apply("Concat", last, axis=-1)
    labels = labels.reshape((*labels.shape, 1))
    counted = labels.apply("Equal", IGNORED).apply("Not").cast(y.dtype).sum()
    return (y.apply("CrossEntropy", labels).sum() / counted).reshape(())


class Optimizer:
    """Adds the nodes that update a weight, and the weights that hold the optimizer's state."""

    def __init__(
        self,
        b: Rewriter,
        training: Training,
        rate: Tensor | None = None,
        weight_decay: float | None = None,
    ) -> None:
        """`rate` replaces the training's own. As in PyTorch, AdamW decays the weight itself, and
        the other optimizers add the decay to the gradient."""
        self._b, self._training = b, training
        self._rate = training.lr if rate is None else rate
        self._decay = training.usual_weight_decay if weight_decay is None else weight_decay
        self.updates: dict[str, Value] = {}

    def update(
        self, weight: Tensor, gradient: Tensor, name: str = "", start: Tensor | None = None
    ) -> Tensor:
        """Gives the new weight. Its state is named after `name`, or else after the weight. `start`
        is the weight's value at the end of the forward pass, if that has changed it."""
        rules: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
            "sgd": (self._sgd, ()),
            "momentum": (self._momentum, ("momentum",)),
            "nesterov": (self._momentum, ("momentum",)),
            "adam": (self._adam, ("m", "v")),
            "adamw": (self._adamw, ("m", "v")),
        }
        rule, slots = rules[self._training.optimizer]
        name, start = name or weight.value.name, start or weight
        state = [weight, *(self._state(f"{name}/{slot}", weight.shape, weight) for slot in slots)]
        if self._decay and self._training.optimizer != "adamw":
            gradient = gradient + start * self._decay
        news = as_tuple(rule(start, *state[1:], gradient))
        self.updates |= {old.value.name: new.value for old, new in zip(state, news, strict=True)}
        return news[0]

    def _rate_for(self, weight: Tensor) -> Tensor | float:
        return self._rate.cast(weight.dtype) if isinstance(self._rate, Tensor) else self._rate

    def _state(self, name: str, shape: Shape, like: Tensor | None, start: float = 0.0) -> Tensor:
        return self._b.state(name, shape, like.dtype if like else "float32", start)

    def _sgd(self, weight: Tensor, gradient: Tensor) -> Tensor:
        return weight.apply("SGD", self._rate_for(weight), gradient)

    def _momentum(self, weight: Tensor, accum: Tensor, gradient: Tensor) -> Tensor:
        nesterov = self._training.optimizer == "nesterov"
        operands = accum, self._rate_for(weight), gradient, _MOMENTUM
        return weight.apply("ApplyMomentum", *operands, use_nesterov=nesterov, with_accum=True)

    @cached_property
    def _powers(self) -> list[Tensor]:
        """Each beta to the power of the step's number."""
        powers = []
        with self._b.naming("optimizer", Origin("optimizer", phase=Phase.UPDATE)):
            for number, beta in enumerate(_BETAS, 1):
                previous = self._state(f"optimizer/beta{number}_power", (), None, 1.0)
                powers.append(previous * beta)
                self.updates[previous.value.name] = powers[-1].value
        return powers

    @cached_property
    def _corrected(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rate, epsilon and decay to give the Adam operators. Those follow MindSpore, which
        corrects the moments' bias differently; with these values the result is PyTorch's."""
        first, second = self._powers
        with self._b.naming("optimizer", Origin("optimizer", phase=Phase.UPDATE)):
            root = (1 - second).apply("Sqrt")
            correction = root / (1 - first)
            return correction * self._rate, root * _EPSILON, self._decay / correction

    def _adam(self, weight: Tensor, m: Tensor, v: Tensor, gradient: Tensor) -> Tensor:
        first, second, epsilon = (x.cast(weight.dtype) for x in (*self._powers, self._corrected[1]))
        lr = self._rate_for(weight)
        return weight.apply("Adam", m, v, first, second, lr, *_BETAS, epsilon, gradient)

    def _adamw(self, weight: Tensor, m: Tensor, v: Tensor, gradient: Tensor) -> Tensor:
        rate, epsilon, decay = (x.cast(weight.dtype) for x in self._corrected)
        return weight.apply("AdamWeightDecay", m, v, rate, *_BETAS, epsilon, decay, gradient)
