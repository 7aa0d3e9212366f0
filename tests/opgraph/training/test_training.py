import numpy as np
import pytest
from scipy.special import log_softmax

from opgraph.build.builder import Builder
from opgraph.errors import InputError, OptionError
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import conform
from opgraph.ir.dims import concrete
from opgraph.ir.sources import InMemory
from opgraph.training.step import Training, training_step
from passes.compile import compile_plan
from passes.variants import expanded, prepare
from strategy.space.space import Request
from tests.support.layouts import collectives
from tests.support.plans import CASES, arrays, load_case, make_space, run_plan, training_of

RNG = np.random.default_rng


def take_steps(step, inputs, count):
    """The loss before each step, and the state after the last."""
    losses = []
    for _ in range(count):
        outputs, updates, _ = evaluate(step, inputs)
        losses.append(float(outputs["loss"]))
        step = step.with_sources({name: InMemory(new.copy) for name, new in updates.items()})
    return losses, updates


@pytest.mark.parametrize("name", ["bert", "llama", "vit"])
def test_losses_are_those_of_pytorch(name):
    model = CASES / "models" / f"{name}.onnx"
    settings, want = training_of(model)
    step = prepare(load_case(model, dynamic=True), Training(**settings))[-1].graph
    losses, _ = take_steps(step, conform(step, arrays(model, "training")), len(want))
    np.testing.assert_allclose(losses, want, rtol=1e-5)


def reference_steps(optimizer, w, gradient, lr, count):
    m = v = 0
    for t in range(1, count + 1):
        g = gradient(w)
        if optimizer in ("adam", "adamw"):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            w = w * (1 - lr * 0.01) if optimizer == "adamw" else w
            w = w - lr * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        else:
            m = 0.9 * m + g
            w = w - lr * {"sgd": g, "momentum": m, "nesterov": g + 0.9 * m}[optimizer]
    return w


@pytest.mark.parametrize("scale", [1, 1e-4], ids=["usual", "gradients-near-epsilon"])
@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "nesterov", "adam", "adamw"])
def test_optimizer_follows_pytorch_formula(optimizer, scale):
    w, x, labels = RNG(0).normal(size=(3, 7)) * [[1], [scale], [scale]]
    b = Builder()
    model = b.finish({"y": b.input("x", (7,), "float64") * b.weight("w", w)})
    step = training_step(model, Training("mse", optimizer=optimizer, lr=0.1))
    _, state = take_steps(step, {"x": x, "labels": labels}, 4)
    want = reference_steps(optimizer, w, lambda w: 2 * (x * w - labels) * x / 7, 0.1, 4)
    np.testing.assert_allclose(state["w"] - w, want - w, rtol=1e-4)


def classifier(w, shape=(6, 4)):
    b = Builder()
    return b.finish({"logits": b.input("x", shape, w.dtype) @ b.weight("w", w)})


def cross_entropy(logits, labels):
    counted = labels != -100
    return -log_softmax(logits[counted], -1)[np.arange(counted.sum()), labels[counted]].mean()


@pytest.mark.parametrize("loss", ["cross-entropy", "causal-lm"])
def test_cross_entropy_is_the_mean_over_rows_that_count(loss):
    w, x = RNG(0).normal(size=(4, 5)), RNG(1).normal(size=(2, 3, 4))
    labels = np.array([[1, -100, 4], [0, 2, 3]])
    step = training_step(classifier(w, x.shape), Training(loss))
    pair = (x @ w, labels) if loss == "cross-entropy" else ((x @ w)[:, :-1], labels[:, 1:])
    got = evaluate(step, {"x": x, "labels": labels}).outputs["loss"]
    np.testing.assert_allclose(got, cross_entropy(*pair))


@pytest.mark.parametrize("label", [-1, 5])
def test_label_that_is_no_class_is_refused(label):
    step = training_step(classifier(np.ones((4, 5)), (1, 4)), Training("cross-entropy"))
    with pytest.raises(InputError, match=f" {label} is "):
        evaluate(step, {"x": np.ones((1, 4)), "labels": np.array([label])})


def test_cross_entropy_over_a_sharded_vocabulary_gathers_no_logits_and_has_no_clamp():
    rows, vocabulary = 6, 20_001
    w = RNG(0).normal(0, 40, (4, vocabulary)).astype("float32")
    x = RNG(1).normal(size=(rows, 4)).astype("float32")
    labels = np.array([0, 20_000, -100, 10_000, 10_001, 7])
    step = expanded(prepare(classifier(w), Training("cross-entropy"))[-1].graph)
    space = make_space(step, (2,))
    held = space.held["w"]
    by_columns = [n for n, each in enumerate(held.port.layouts) if each.splits == (1, 2)]
    plan = space.complete(Request({held.variable: by_columns}))

    outputs, _, gradients = run_plan(plan, {"x": x, "labels": labels})

    moved = [node.outputs[0].shape for node in collectives(compile_plan(plan).program)]
    assert moved and all(np.prod(concrete(shape, {"@0": 0})) <= rows for shape in moved)
    logits = x.astype(float) @ w
    assert outputs["loss"] > 100
    np.testing.assert_allclose(outputs["loss"], cross_entropy(logits, labels), rtol=1e-6)
    g = np.exp(log_softmax(logits, -1)) - (labels[:, None] == np.arange(vocabulary))
    np.testing.assert_allclose(gradients["w"], x.T @ (g * (labels != -100)[:, None]) / 5, atol=1e-5)


def model_with(outputs, input_name="x", trainable=True):
    b = Builder()
    x = b.input(input_name, (3,))
    y = x * b.weight("a.w", (3,), trainable=trainable) + b.weight("b[0]", (3,), trainable=trainable)
    return b.finish(outputs(x, y))


PLAIN = model_with(lambda x, y: {"y": y})
SEVERAL = model_with(lambda x, y: {"y": y, "sign": y.cast("int64"), "x2": x * 2, "sum": y.sum()})


def test_frozen_weights_are_not_updated():
    step = training_step(PLAIN, Training("mse", freeze=("b[0]",)))
    assert list(step.updates) == list(step.gradients) == ["a.w"]
    assert not step.weights["b[0]"].trainable


def test_scalar_output_is_its_own_loss():
    step = training_step(SEVERAL, Training(loss_output="sum"))
    x = np.array([1, -2, 3], "float32")
    np.testing.assert_array_equal(evaluate(step, {"x": x}).gradients["a.w"], x)


@pytest.mark.parametrize(
    ("model", "training", "message"),
    [
        (model_with(lambda x, y: {"y": y}, trainable=False), Training("mse"), "nothing to train"),
        (PLAIN, Training("mse", freeze=("c*",)), r"'c\*' matches no weight. They are 'a.w'"),
        (PLAIN, Training("mse", freeze=("*",)), "matches every weight"),
        (PLAIN, Training(), "not a scalar loss. Choose one with --loss"),
        (PLAIN, Training("causal-lm"), "rank 2 or more"),
        (PLAIN, Training("mse", "z"), "must name one of the outputs 'y'"),
        (SEVERAL, Training("mse"), "must name one of the outputs 'y', 'sign'"),
        (SEVERAL, Training("mse", "sign"), "int64, so it has no gradient"),
        (SEVERAL, Training("mse", "x2"), "depends on no trainable weight"),
        (model_with(lambda x, y: {"y": y}, "labels"), Training("mse"), "already has a value"),
    ],
)
def test_what_cannot_be_trained_is_explained(model, training, message):
    with pytest.raises(OptionError, match=message):
        training_step(model, training)
