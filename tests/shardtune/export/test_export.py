"""`export` and `--for`. tests/slow/test_apply_export.py checks the same in the frameworks."""

import json
from math import prod

import numpy as np
import onnx
import pytest

import shardtune
from opgraph.ir.box import coordinates
from shardtune.export import expressible
from shardtune.export.mindspore import layout_item
from shardtune.export.targets import PLACEMENTS
from shardtune.models.parameters import parameter_of
from shardtune.storage.runs.reader import RunFolder
from strategy.layouts.layout import Layout
from tests.support.cli import invoke, refusal
from tests.support.onnx_files import imported, model_of, normal
from tests.support.plans import CASES, load_case
from tests.support.reference import mindspore_cases
from tests.support.runs import AWKWARD, MEGATRON, MLP, awkward_model, predicted

pytestmark = pytest.mark.usefixtures("no_devices")

TARGETS = ["jax", "dtensor", "mindspore"]


def export(run, target, *options):
    invoke("export", run, "--to", target, "--output", run / "export.json", *options)
    return json.loads((run / "export.json").read_text())


def by_name(tensors):
    return {tensor["name"]: tensor for tensor in tensors}


def product_of(rows, inner, columns):
    b = shardtune.Builder()
    return b.finish({"y": b.input("x", (rows, inner)) @ b.weight("w", (inner, columns))})


def placed(array, target, mesh, placements, rank):
    """The part of `array` that the target would give to `rank`, by the target's own rules."""
    position = np.unravel_index(rank, mesh)
    if target == "dtensor":
        for count, index, placement in zip(mesh, position, placements, strict=True):
            if placement["kind"] == "shard":
                step = -(-array.shape[placement["dim"]] // count)
                bounds = [step * part for part in range(1, count)]
                array = np.split(array, bounds, placement["dim"])[index]
        return array
    for dim, entry in enumerate(placements):
        for name in [] if entry in (None, "None") else np.atleast_1d(entry):
            axis = int(name.removeprefix("axis"))
            array = np.split(array, mesh[axis], dim)[position[axis]]
    return array


def placed_by_item(array, item, rank):
    """The same for an entry of MindSpore's strategy file."""
    mesh = item["dev_matrix"]
    names = [None if entry < 0 else f"axis{len(mesh) - 1 - entry}" for entry in item["tensor_map"]]
    return placed(array, "mindspore", mesh, names, rank)


def numbered(shape):
    return np.arange(prod(shape)).reshape(shape)


def ours(array, layout, rank):
    return layout.box.at(coordinates(layout.mesh, rank)).take(array)


def test_one_plan_in_the_words_of_each_target(tmp_path):
    run = predicted("mlp", 4, tmp_path, dims=MLP, pins=MEGATRON, trials=1)
    copy, rows, columns = {"kind": "replicate"}, *({"kind": "shard", "dim": d} for d in (0, 1))
    for target, x, up in [
        ("jax", ["axis0", None], [None, "axis1"]),
        ("dtensor", [rows, copy], [copy, columns]),
        ("mindspore", ["axis0", "None"], ["None", "axis1"]),
    ]:
        document = export(run, target)
        assert document["mesh"] == {"shape": [2, 2], "axis_names": ["axis0", "axis1"]}
        assert document["inputs"] == [
            {"name": "x", "dtype": "float32", "shape": [8, 16], "placements": x}
        ]
        assert by_name(document["weights"])["layers.0.up.weight"]["placements"] == up
        assert [(a["name"], a["placements"], a["read_by"]) for a in document["activations"]] == [
            (f"layers.{n}.down.MatMul:0", x, [f"layers.{n + 1}.up.MatMul"]) for n in (0, 1)
        ]


@pytest.mark.parametrize(
    ("target", "model"), [("jax", "gpt2"), ("dtensor", "bert"), ("mindspore", "vit")]
)
def test_every_plan_searched_for_a_target_exports_the_slices_that_we_hold(target, model, tmp_path):
    path = CASES / "models" / f"{model}.onnx"
    options = {"inputs": path.with_suffix(".inputs.npz"), "sampler": "random", "trials": 6}
    run, split = RunFolder(predicted(path, 4, tmp_path, for_=target, **options)), 0
    for trial in range(1, 6):
        document, held = export(tmp_path, target, "--trial", trial), run.plan(trial).held
        mesh = document["mesh"]["shape"]
        for tensor, rank in ((t, r) for t in document["weights"] for r in range(4)):
            whole = numbered(tensor["shape"])
            want = ours(whole, held[tensor["name"]], rank)
            split += want.size < whole.size
            assert np.array_equal(placed(whole, target, mesh, tensor["placements"], rank), want)
            if tensor["orientation"] == "transposed":
                got = placed(whole.T, target, mesh, tensor["parameter_placements"], rank)
                assert np.array_equal(got, want.T)
            if target == "mindspore":
                item = document["parallel_layout_item"][tensor["name"]]
                assert np.array_equal(placed_by_item(whole, item, rank), want)
    assert split > 50


@pytest.mark.parametrize(
    ("factors", "axes", "targets"),
    [
        ((8,), ((0, 1),), TARGETS),
        ((2, 6), ((0,), (1,)), TARGETS),
        ((8,), ((1, 0),), ["jax"]),
        ((7,), ((0,),), ["dtensor"]),
        ((7,), ((0, 1),), ["dtensor"]),
        ((3, 4), ((0,), ()), []),
        ((3, 4), ((), (0,)), []),
    ],
)
def test_what_each_target_can_express(factors, axes, targets):
    layout, whole = Layout((2, 2), (factors,), axes), numbered([prod(factors)])
    assert [target for target in TARGETS if expressible(target)(layout)] == targets
    for target, rank in ((target, rank) for target in targets for rank in range(4)):
        got = placed(whole, target, (2, 2), PLACEMENTS[target](layout), rank)
        assert np.array_equal(got, ours(whole, layout, rank))


@pytest.mark.parametrize("target", TARGETS)
def test_a_plan_that_cannot_be_expressed_is_refused(target, tmp_path):
    """We cut 10 columns as 3, 3, 2, 2, and torch as 3, 3, 3, 1."""
    run = predicted(product_of(4, 4, 10), 4, tmp_path, pins={"MatMul": "((1,1),(1,4))"}, trials=9)
    trial = shardtune.load(run).results.query("mesh == '4'")["trial"].iloc[0]
    output = tmp_path / "export.json"
    message = refusal("export", run, "--to", target, "--trial", trial, "--output", output)
    assert f"cannot export 'w' to {target}: its dimension 1 (10)" in message
    assert f"--for {target}" in message
    assert not output.exists()


def test_a_one_device_plan_is_replicated_on_every_device(tmp_path):
    run = predicted("mlp", 4, tmp_path, dims=MLP, trials=1)
    whole = {"jax": [None, None], "dtensor": [{"kind": "replicate"}], "mindspore": ["None"] * 2}
    for target in TARGETS:
        document = export(run, target)
        assert (document["mesh"]["shape"], document["activations"]) == ([4], [])
        tensors = document["weights"] + document["inputs"] + document["outputs"]
        assert [tensor["placements"] for tensor in tensors] == [whole[target]] * 8
    item = document["parallel_layout_item"]["layers.0.up.weight"]
    assert (item["dev_matrix"], item["tensor_map"]) == ([4], [-1, -1])
    assert "run's own files" in refusal("export", run, "--to", "jax", "--output", run / "study.db")


def test_optimizer_state_and_dynamic_sizes(tmp_path):
    options = {"optimizer": "adam", "with_passes": ["shard-optimizer"], "dynamic": ["batch"]}
    run = predicted("mlp", 2, tmp_path, dims=MLP, train=True, trials=2, **options)
    document = export(run, "jax", "--trial", 1)
    assert len(document["weights"]) == 6
    held = RunFolder(run).plan(1).held
    for weight in document["weights"]:
        assert len(weight["optimizer"]) == 2
        for slot, state in weight["optimizer"].items():
            splits = held[f"{weight['name']}/{slot}"].splits
            assert sorted(splits) == [1, 2]
            assert state["placements"] == ["axis0" if count == 2 else None for count in splits]
    assert (document["inputs"][0]["shape"], document["multiples"]) == (["batch", 16], {"batch": 2})


@pytest.mark.parametrize("name", ["bert", "bert-legacy"])
def test_linear_layers_get_back_their_names(name):
    graph = load_case(CASES / "models" / f"{name}.onnx")
    found = {parameter_of(graph, weight): w.value.shape for weight, w in graph.weights.items()}
    shapes = {each.name.partition("layer.")[2]: s for each, s in found.items() if each.transposed}
    assert len(shapes) == 12
    assert shapes["1.intermediate.dense.weight"] == (32, 128)
    assert shapes["0.attention.self.key.weight"] == (32, 32)


def test_a_name_comes_from_the_module_if_there_is_no_bias(tmp_path):
    model = model_of(
        "(float[2,3] x) => (float[2,4] y) { y = MatMul(x, val_7) }", val_7=normal(3, 4)
    )
    model.graph.node[0].name = "/net/net.0/MatMul"
    assert parameter_of(imported(model, tmp_path), "val_7") == ("net.0.weight", True, "module")


def test_a_name_that_is_lost_is_not_guessed(tmp_path):
    model = model_of(
        "(float[2,3] x) => (float[2,4] y) { y = MatMul(x, val_7) }", val_7=normal(3, 4)
    )
    onnx.save(model, tmp_path / "m.onnx")
    run = predicted(tmp_path / "m.onnx", 2, tmp_path / "run", trials=1)
    said = invoke("export", run, "--to", "dtensor", "--output", tmp_path / "e.json").stdout
    assert "does not say which parameters these are: 'val_7'" in said
    (weight,) = export(run, "dtensor")["weights"]
    fields = "parameter", "orientation", "parameter_placements"
    assert [weight[field] for field in fields] == [None, "unknown", None]


def test_names_stay_text(tmp_path):
    run = predicted(awkward_model(tmp_path), 2, tmp_path / "run", trials=1)
    names = [f"{name}.weight" for name in AWKWARD]
    for target in TARGETS:
        assert [weight["parameter"] for weight in export(run, target)["weights"]] == names
    assert list(export(run, "mindspore")["parallel_layout_item"]) == names


def reference_cases(wanted):
    cases = mindspore_cases("strategy_files")
    return [each for each in cases if each.values[0] is None or wanted(each.values[0])]


@pytest.mark.parametrize(
    "case", reference_cases(lambda case: case["expected"].get("interleaved_parallel") is False)
)
def test_mindspore_layouts(case):
    mesh, tensor_map = case["device_matrix"], case["expected"]["tensor_map"]
    axes = [tuple(len(mesh) - 1 - e for e in np.atleast_1d(each) if e >= 0) for each in tensor_map]
    layout = Layout(tuple(mesh), ((8,), (16,)), tuple(axes))
    call = json.dumps(PLACEMENTS["mindspore"](layout))
    for axis, alias in enumerate(case["alias_name"]):
        call = call.replace(f"axis{axis}", alias)
    assert json.loads(call) == case["call"]
    item, whole = layout_item(layout, (8, 16), 8), numbered((8, 16))
    for rank in case["expected"]["rank_list"]:
        assert np.array_equal(placed_by_item(whole, item, rank), ours(whole, layout, rank))


@pytest.mark.parametrize("case", reference_cases(lambda case: "src_file" in case))
def test_mindspore_strategy_files(case, tmp_path):
    parts = []
    for name, mesh in (("src_file", "2x4"), ("dst_file", "8")):
        (operator,) = case[name]["parallel_strategy_item"].values()
        options = {"pins": {"MatMul": operator["parallel_strategy"]}, "for_": "mindspore"}
        run = predicted(product_of(8, 8, 16), 8, tmp_path / name, trials=3, **options)
        trial = shardtune.load(run).results.query(f"mesh == '{mesh}'")["trial"].iloc[0]
        document = export(run, "mindspore", "--trial", trial)
        expected = case[name] | {"parallel_strategy_item": {"MatMul_w": operator}}
        assert {key: document[key] for key in expected} == expected
        item = document["parallel_layout_item"]["w"]
        parts.append([set(placed_by_item(numbered((8, 16)), item, r).flat) for r in range(8)])
    needed = [[rank for rank, had in enumerate(parts[0]) if had & want] for want in parts[1]]
    assert needed == case["expected"]["source_ranks_needed_by_dst_rank"]
