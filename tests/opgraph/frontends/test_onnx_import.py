import numpy as np
import pytest

from opgraph.errors import InputError, ModelError
from opgraph.ir.verify import verify
from tests.support.onnx_files import imported, model_of, normal, onnxruntime_outputs, outputs_of
from tests.support.plans import CASES, MODELS, TRAPS, arrays, assert_close, load_case


def ops(graph):
    return [node.op.name for node in graph.nodes]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("model", MODELS + TRAPS, ids=lambda path: path.stem)
def test_case_gives_its_expected_outputs(model, dynamic):
    graph = load_case(model, dynamic)
    verify(graph)
    got = outputs_of(graph, **arrays(model, "inputs"))
    assert_close(got, arrays(model, "expected"), tolerance=1e-5)


@pytest.mark.parametrize("name", ["bert", "bert-legacy", "gpt2", "llama"])
def test_dynamic_model_matches_onnxruntime_at_other_sizes(name):
    model = CASES / "models" / f"{name}.onnx"
    graph = load_case(model, dynamic=True)
    for shape in [(3, 7), (1, 20), (2, 1)]:
        inputs = {key: np.resize(array, shape) for key, array in arrays(model, "inputs").items()}
        assert_close(outputs_of(graph, **inputs), onnxruntime_outputs(model, **inputs))


def test_unsupported_operators_are_named_together(tmp_path):
    model = model_of("(float[2,2] x) => (float y) { d = Det(x) y = local.Odd(d) }")
    with pytest.raises(ModelError, match=r"Det: 'Det\.d'\n  local\.Odd: 'Odd\.y'"):
        imported(model, tmp_path)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "y = ReduceSum<axes=[0,-1], keepdims=0>(x)"),
        (11, "y = ReduceMean<axes=[1]>(x)"),
        (11, "u = Unsqueeze<axes=[0,-1]>(x) y = Squeeze<axes=[0]>(u)"),
        (11, "a, y = Split<axis=-1, split=[1,3]>(x)"),
        (11, "y, b = Split<axis=2>(x)"),
        (11, "y = Softmax(x)"),
        (9, "y = Slice<starts=[1,-3], ends=[9,-1], axes=[1,2]>(x)"),
        (9, "y, i = TopK<k=2>(x)"),
        (9, "y = Clip<min=0.0>(x)"),
        (9, "y = Pad<pads=[0,1,0,0,2,1], value=1.5>(x)"),
        (9, "y, mask = Dropout<ratio=0.5>(x)"),
        (11, "y = LogSoftmax<axis=0>(x)"),
        (11, "y = Flatten<axis=-1>(x)"),
    ],
)
def test_older_forms_match_onnxruntime(opset, body, tmp_path):
    model = model_of(f"(float[n,3,4] x) => (float[] y) {{ {body} }}", opset)
    x = normal(2, 3, 4)
    got = outputs_of(imported(model, tmp_path, n=5), x=x)
    assert_close(got, onnxruntime_outputs(model, x=x), tolerance=1e-6)


def test_an_opset_below_7_is_converted_if_onnx_can(tmp_path):
    text = "(float[2,3] x, float[2] b) => (float[2,3] y) { y = Add<broadcast=1, axis=0>(x, b) }"
    x, b = normal(2, 3), normal(2, seed=1)
    got = outputs_of(imported(model_of(text, 6), tmp_path), x=x, b=b)
    assert_close(got, {"y": x + b[:, None]})
    with pytest.raises(ModelError, match=r"opset 1, in which Cast differ.*cannot convert it"):
        imported(model_of('(float[2] x) => (int32[2] y) { y = Cast<to="INT32">(x) }', 1), tmp_path)


def test_shape_arithmetic_is_folded(tmp_path):
    text = """(float[n,m,6] x) => (float[] y) {
        s = Shape(x) n = Gather(s, zero) m = Gather(s, one) rows = Mul(n, m)
        target = Concat<axis=0>(rows, rest) y = Reshape(x, target) }"""
    graph = imported(model_of(text, zero=[0], one=[1], rest=[2, -1]), tmp_path, n=2, m=3)
    assert (ops(graph), graph.guards) == (["Reshape"], ())
    assert str(graph.outputs["y"].type) == "float32[m*n, 2, 3]"


@pytest.mark.parametrize("op", ["ConstantOfShape(s)", "Expand(half, s)"])
def test_broadcast_scalar_imports_as_fill(op, tmp_path):
    text = f"(float[n,6] x) => (float[n,6] y) {{ s = Shape(x) y = {op} }}"
    assert ops(imported(model_of(text, half=np.float32(0.5)), tmp_path, n=2))[-1] == "FillV2"


def test_operator_on_a_weight_is_not_folded(tmp_path):
    text = "(float[2] x) => (float[] y) { t = Transpose(w) p = MatMul(x, t) y = Mul(p, scale) }"
    graph = imported(model_of(text, w=normal(3, 2), scale=np.float32(2)), tmp_path)
    assert "Transpose" in ops(graph)
    assert {name: weight.trainable for name, weight in graph.weights.items()} == {"w": True}


def test_guard_refuses_sizes_at_which_the_graph_would_be_wrong(tmp_path):
    text = "(float[n] x) => (float[] y) { s = Shape(x) [cut] y = Slice(table, zero, s) }"
    graph = imported(model_of(text, table=normal(4), zero=[0]), tmp_path, n=2)
    np.testing.assert_array_equal(outputs_of(graph, x=normal(4))["y"], normal(4))
    with pytest.raises(InputError, match=r"node 'cut' needs .* does not hold at n = 5"):
        outputs_of(graph, x=normal(5))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
@pytest.mark.parametrize(
    ("start", "end"), [(1, -1), (-3, 2**63 - 1), (4, 0), (-1, -(2**63)), (0, 3)]
)
def test_dynamic_slice_is_right_wherever_its_guards_hold(start, end, step, tmp_path):
    text = "(float[n] x) => (float[] y) { y = Slice(x, start, end, axis, step) }"
    model = model_of(text, start=[start], end=[end], axis=[0], step=[step])
    for sample in (2, 6):
        graph = imported(model, tmp_path, n=sample)
        for x in map(normal, range(1, 9)):
            try:
                got = outputs_of(graph, x=x)["y"]
            except InputError:
                assert len(x) != sample
            else:
                np.testing.assert_array_equal(got, x[start:end:step])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Reshape(x, s)", r"Reshape 'Reshape.y': its shape \('s'\) cannot be known"),
        ("y = ConstantOfShape(s)", "cannot be known before the model runs"),
        ("y = Add(x, nowhere)", "'nowhere' is used before it is defined"),
        ("z = Neg(x)", "'y' is used before it is defined"),
        ("y = Gemm(x)", "input 1 is missing"),
        ("y = MatMul(x, x)", "inner sizes 3 and 2 differ"),
        ("y = Concat(x, x)", "cannot import Concat"),
        ("y = Transpose<perm=[0,0]>(x)", "not a permutation"),
        ("y = Cast<to=8>(x)", "element type STRING"),
        (" = Neg(x) y = Neg(x)", "no output"),
        ("y, z = Neg(x) w = Neg(z)", "'z'"),
    ],
)
def test_malformed_graph_is_explained(body, message, tmp_path):
    model = model_of(f"(float[2,3] x, int64[2] s) => (float[] y) {{ {body} }}")
    with pytest.raises(ModelError, match=message):
        imported(model, tmp_path)


def test_nested_local_functions_are_inlined(tmp_path):
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    text = f"""(float[2,3] x) => (float[2,3] y) {{ y = local.Outer<along=0>(x) }}
        {header} Outer<along>(a) => (b) {{ t = local.Twice(a) b = Softmax<axis: int=@along>(t) }}
        {header} Twice(a) => (b) {{ b = Add(a, a) }}"""
    model, x = model_of(text), normal(2, 3)
    assert_close(outputs_of(imported(model, tmp_path), x=x), onnxruntime_outputs(model, x=x))


def test_nodes_keep_their_names_and_modules(tmp_path):
    model = model_of("(float[2] x) => (float[2] y) { t = Neg(x) y = Exp(t) }")
    first, second = model.graph.node
    first.name, second.name = "/layer.0/query/Neg", "<b>é</b>"
    second.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'head.out', 'exp']")
    nodes = imported(model, tmp_path).nodes
    assert [node.name for node in nodes] == [first.name, second.name]
    assert [node.origin.scope for node in nodes] == ["layer.0.query", "head.out"]
