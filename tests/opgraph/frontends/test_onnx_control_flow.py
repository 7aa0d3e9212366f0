"""If, Loop and Scan become straight code if sizes or flags decide them. Others are refused."""

import io
import time
import warnings

import numpy as np
import onnx
import pytest
import torch

import shardtune
from opgraph.errors import InputError, ModelError
from opgraph.evaluation.evaluate import evaluate
from opgraph.training.step import Training, training_step
from tests.support.onnx_files import (
    assert_agrees_with_onnxruntime,
    imported,
    model_of,
    normal,
    onnxruntime_outputs,
    outputs_of,
)
from tests.support.plans import CASES, assert_close, load_case

X = normal(4, 3)
STORED = {"w": normal(3, 3), "zero": 0, "one": 1, "three": 3, "yes": True, "no": False}


def on_x(body, inputs="", **stored):
    return model_of(f"(float[n,3] x{inputs}) => (float[] y) {{ {body} }}", **STORED, **stored)


def branches(condition, then, otherwise, result="y"):
    return (
        f"{result} = If({condition}) <then_branch = t () => (float[] r) {{ {then} }}, "
        f"else_branch = e () => (float[] r) {{ {otherwise} }}>"
    )


def loop(results, operands, body, scanned=""):
    """The body makes `go` and `next` of `i`, `going` and `h`."""
    return (
        f"{results} = Loop({operands}) <body = b (int64 i, bool going, float[] h) => "
        f"(bool go, float[] next{scanned}) {{ {body} }}>"
    )


ROWS = "s = Shape(x) rows = Gather(s, zero)"
STEP = "p = MatMul(h, w) next = Tanh(p)"
COUNTED = f"go = Identity(going) {STEP}"
FLOWS = {
    "if-on-a-size": f"{ROWS} many = Greater(rows, three) "
    + branches("many", "r = MatMul(x, w)", "r = EyeLike(x)"),
    "if-in-an-if": branches("no", "r = Neg(x)", branches("yes", "r = Exp(x)", "r = Sin(x)", "r")),
    "for": loop("y", 'three, "", x', COUNTED),
    "for-each-row": f"{ROWS} {loop('y', 'rows, yes, x', COUNTED)}",
    "never": loop("y", "three, no, x", COUNTED),
    "while": loop("y", '"", yes, x', f"go = Less(i, three) {STEP}"),
    "break": loop("y", "three, yes, x", f"go = Less(i, one) {STEP}"),
    "collect": loop("last, y", "three, yes, x", f"{COUNTED} row = Gather(h, i)", ", float[] row"),
    "if-in-a-loop": loop(
        "y",
        "three, yes, x",
        "go = Identity(going) first = Equal(i, zero) "
        + branches("first", "r = Exp(h)", "r = MatMul(h, w)", "next"),
    ),
    "loop-in-a-loop": loop(
        "y",
        "three, yes, x",
        "go = Identity(going) next = Loop(i, yes, h) <body = c (int64 j, bool g, float[] a) => "
        "(bool g2, float[] b) { g2 = Identity(g) m = MatMul(a, w) b = Sin(m) }>",
    ),
    "scan-backwards": """first = Gather(x, zero) last, y = Scan(first, x) <num_scan_inputs = 1,
        scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
        body = b (float[3] h, float[3] row) => (float[3] next, float[3] out) {
            p = MatMul(h, w) next = Add(p, row) out = Tanh(next) }>""",
    "sequences": """parts = SplitToSequence<keepdims = 0>(x) fewer = SequenceErase(parts, one)
        last = SequenceAt(parts, three) more = SequenceInsert(fewer, last, zero)
        stack = ConcatFromSequence<axis = 1, new_axis = 1>(more) count = SequenceLength(fewer)
        pair = SequenceConstruct(stack, stack) both = ConcatFromSequence<axis = 0>(pair)
        factor = Cast<to = 1>(count) y = Mul(both, factor)""",
}


@pytest.mark.parametrize("body", FLOWS.values(), ids=FLOWS)
def test_flow_agrees_with_onnxruntime(body, tmp_path):
    model = on_x(body)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = len(X)
    assert_agrees_with_onnxruntime(model, {"x": X}, tmp_path)


@pytest.mark.parametrize(("name", "fits"), [("if-on-a-size", 9), ("for-each-row", 4)])
def test_a_guard_holds_the_size_that_decided(name, fits, tmp_path):
    model, x = on_x(FLOWS[name]), normal(fits, 3)
    graph = imported(model, tmp_path, n=4)
    assert_close(outputs_of(graph, x=x), onnxruntime_outputs(model, x=x))
    with pytest.raises(InputError, match="does not hold at n = 2"):
        outputs_of(graph, x=X[:2])


@pytest.mark.parametrize("cached", [False, True])
def test_a_merged_decoder_follows_its_flag(cached, tmp_path, on_threads):
    choice = branches("use_cache", "k = MatMul(x, w) r = Concat<axis=0>(past, k)", "r = Mul(x, v)")
    model = on_x(choice, ", float[m,3] past, bool[1] use_cache", v=normal(3))
    onnx.save(model, tmp_path / "m.onnx")
    inputs = {"x": X, "past": normal(2, 3), "use_cache": np.array([cached])}
    options = {"out": tmp_path / "run", "inputs": inputs, "dynamic": ["m"], "trials": 4}
    with shardtune.search(tmp_path / "m.onnx", 2, **options) as run:
        assert set(run.results["status"]) == {"ok"}
        longer = {**inputs, "past": normal(5, 3)}
        assert_close(run.execute(longer), onnxruntime_outputs(model, **longer))
        with pytest.raises(InputError, match="the value of 'use_cache'"):
            run.execute({**inputs, "use_cache": np.array([not cached])})
    with pytest.raises(ModelError, match="given in --inputs"):
        imported(model, tmp_path, n=4, m=2)


def test_a_weight_in_a_loop_is_one_parameter_and_one_in_an_idle_branch_none(tmp_path):
    body = f"{loop('z', 'three, yes, x', COUNTED)} " + branches(
        "yes", "r = Neg(z)", "r = MatMul(z, idle)"
    )
    graph = imported(on_x(body, idle=normal(3, 3, seed=1)), tmp_path, n=4)
    assert set(training_step(graph, Training("mse")).gradients) == {"w"}


LARGE = "total = ReduceSum<keepdims=0>(x) limit = Cast<to=1>(one) large = Greater(total, limit) "


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (LARGE + branches("large", "r = Neg(x)", "r = Exp(x)"), "If .* condition depends on data"),
        (LARGE + loop("y", "three, large, x", COUNTED), "Loop .* condition depends on data"),
        (LARGE + "m = Cast<to=7>(total) " + loop("y", "m, yes, x", COUNTED), "count depends on"),
        (loop("y", '"", "", x', COUNTED), "never ends"),
        (loop("y", '"", yes, x', COUNTED), "never ends"),
        (branches("no", "r = Neg(x)", "r = Det(x)"), "not supported:\n  Det"),
        ("y = Loop(three, yes, x)", "it has no body"),
    ],
)
def test_what_cannot_be_unrolled_is_refused(body, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        imported(on_x(body), tmp_path, n=4)


HIDDEN = " ".join(f"t{n + 1} = Neg(t{n})" for n in range(50))


@pytest.mark.parametrize(
    ("count", "body"),
    [
        (2**62, STEP),
        (1000, loop("next", "many, yes, h", COUNTED).replace("next =", "out =", 1)),
        (20_000, branches("yes", f"t0 = Neg(h) {HIDDEN} r = Neg(t50)", "r = Neg(h)", "next")),
    ],
    ids=["long", "nested", "large-branch"],
)
def test_a_loop_past_the_limit_is_refused_at_once(count, body, tmp_path):
    body += " next = Neg(out)" * body.startswith("out")
    model = on_x(loop("y", "many, yes, x", f"go = Identity(going) {body}"), many=count)
    start = time.process_time()
    with pytest.raises(ModelError, match="nodes; the limit is 500,000"):
        imported(model, tmp_path, n=4)
    assert time.process_time() - start < 2


def test_the_bags_of_dlrm_are_not_unrolled():
    path = CASES / "models" / "dlrm-bag.onnx"
    graph = load_case(path, dynamic=True)
    inputs = {
        "dense": normal(21, graph.inputs[0].shape[1]),
        "sparse": np.random.default_rng(0).integers(0, 10, (21, *graph.inputs[1].shape[1:])),
    }
    assert_close(outputs_of(graph, **inputs), onnxruntime_outputs(str(path), **inputs))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_whose_offsets_are_data(mode, tmp_path):
    bag, file = torch.nn.EmbeddingBag(9, 4, mode=mode), io.BytesIO()
    sample = {"ids": np.array([3, 1, 4, 1, 5, 8, 2]), "offsets": np.array([0, 2, 3])}
    with warnings.catch_warnings(action="ignore"):
        tensors = tuple(map(torch.from_numpy, sample.values()))
        torch.onnx.export(bag, tensors, file, input_names=[*sample], dynamo=False)
    graph = assert_agrees_with_onnxruntime(onnx.load_from_string(file.getvalue()), sample, tmp_path)
    offsets = np.array([0, 4, 4])
    [got] = outputs_of(graph, ids=sample["ids"], offsets=offsets).values()
    want = bag(tensors[0], torch.from_numpy(offsets))
    np.testing.assert_allclose(got, want.detach(), 1e-5)

    labels = normal(3, 4)
    batch = {"ids": sample["ids"], "offsets": offsets, "labels": labels}
    [gradient] = evaluate(training_step(graph, Training("mse")), batch).gradients.values()
    torch.nn.functional.mse_loss(want, torch.from_numpy(labels)).backward()
    np.testing.assert_allclose(gradient, bag.weight.grad, 1e-5, 1e-6)
