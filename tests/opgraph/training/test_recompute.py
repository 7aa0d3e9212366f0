import pytest

from opgraph.build.builder import Builder
from opgraph.build.rewrite import with_sizes
from opgraph.frontends.builtin import gpt
from opgraph.ir.graph import Phase
from opgraph.structure.layers import layer_paths
from opgraph.training.step import Training
from passes.compile import compile_plan
from strategy.cost.memory import footprints
from tests.support.plans import variant_plan

MODEL = with_sizes(gpt(2, 128, 32, 4, 4, 16), {"batch": 2, "sequence": 128})


def plan_of(policy, layers=99, model=MODEL, loss="causal-lm"):
    return variant_plan(model, Training(loss), (1,), recompute=policy, recomputed_layers=(layers,))


def recomputed(plan):
    return [node for node in plan.graph.nodes if node.origin.phase == Phase.RECOMPUTE]


def peak(plan):
    return footprints(compile_plan(plan).job)[0].peak


def test_each_policy_recomputes_what_it_names():
    attention, cheap, layers = (recomputed(plan_of(p)) for p in ("attention", "cheap", "layers"))
    assert {node.origin.scope.split(".", 2)[2] for node in attention} == {"attention"}
    assert [node.op.name for node in attention].count("Softmax") == 4
    assert {"Gelu", "LayerNorm"} <= {node.op.name for node in cheap}
    assert "MatMul" not in {node.op.name for node in cheap}
    # A layer's last product makes nothing that the layer's own backward pass reads.
    assert [node.op.name for node in layers].count("MatMul") == 4 * 7


def test_every_recomputed_layer_lowers_the_peak():
    peaks = [peak(plan_of("layers", count)) for count in range(4)]
    assert peaks == sorted(set(peaks), reverse=True)
    assert peaks[-1] < 0.55 * peaks[0]


def test_a_model_that_names_no_layers_is_cut_into_segments():
    b = Builder()
    x = b.input("x", (512, 16))
    for number in range(16):
        x = (x @ b.weight(f"w{number}", (16, 16))).apply("Tanh")
    plain, again = (
        peak(plan_of(p, model=b.finish({"y": x}), loss="mse")) for p in ("none", "layers")
    )
    assert again < 0.65 * plain


@pytest.mark.parametrize(
    ("scopes", "layer", "role"),
    [
        (["gpt2.h.3.attn", "gpt2.h.4.attn"], "gpt2.h.3", "gpt2.h.#.attn"),
        (["t5.block.0.layer.1"], "t5.block.0", "t5.block.#.layer.1"),
        (["vgg16.block3.conv1", "vgg16.block4.conv1"], "vgg16.block3", "vgg16.block#.conv1"),
        (["gpt2.wte", "gpt2.h.0"], "", "gpt2.wte"),
    ],
)
def test_layers_are_found_by_their_numbers(scopes, layer, role):
    assert layer_paths(scopes)[scopes[0]] == (layer, role)
