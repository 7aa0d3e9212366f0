"""Attention's forms in the cases that the operator's samples leave out."""

import numpy as np
import pytest
import torch

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from runtime.torch_backend.collectives import Place
from runtime.torch_backend.emit import Target, emit
from runtime.torch_backend.forms.attention import fused, written_out
from runtime.torch_backend.tensors import from_numpy, to_numpy
from tests.support.plans import assert_close

LOWEST = float(np.finfo("float32").min)
SHAPES = {"q": (2, 4, 7, 8), "k": (2, 2, 7, 8), "v": (2, 2, 7, 8), "g": (2, 4, 7, 8)}


def with_gradient(operands=(), dtype="float32", **attrs):
    rng = np.random.default_rng(0)
    arrays = {name: rng.standard_normal(shape).astype(dtype) for name, shape in SHAPES.items()}
    arrays["bias"] = rng.standard_normal((1, 4, 7, 7)).astype(dtype)
    arrays["padding"] = np.arange(7) >= np.array([[0], [3]])  # the first rows then see no key
    b = Builder()
    g, *inputs = (b.input(n, arrays[n].shape, arrays[n].dtype) for n in (*"gqkv", *operands))
    attrs |= {"operands": operands, "scale": 0.4}
    results = b.apply("Attention", *inputs, **attrs)
    results += b.apply("AttentionGrad", g, *results, *inputs, **attrs)
    graph = b.finish({f"y{index}": each for index, each in enumerate(results)})
    return graph, {value.name: arrays[value.name] for value in graph.inputs}


def module_of(graph, device):
    target = Target(Place((1,), 0), torch.device(device), {})
    return emit(graph.nodes, target, {}, [value.name for value in graph.outputs.values()]).module


@pytest.mark.parametrize(
    ("attrs", "is_fused"),
    [
        ({}, True),
        ({"causal": True, "fill": LOWEST}, True),
        ({"causal": True, "operands": ("padding",)}, True),
        ({"causal": True, "window": 3, "offset": 1}, True),
        ({"causal": True, "operands": ("padding",), "fill": LOWEST}, False),
        ({"causal": True, "operands": ("bias", "padding")}, False),
        *(
            ({"causal": True, "operands": ("bias", "padding"), "fill": -1e9, "masking": how}, False)
            for how in ("add", "replace", "replace-product")
        ),
    ],
)
@pytest.mark.parametrize("fewest_for_runs", [2, 128])
def test_results_and_gradients_agree_with_numpy(attrs, is_fused, fewest_for_runs, monkeypatch):
    monkeypatch.setattr(fused, "_RUN", 3)
    monkeypatch.setattr(fused, "_FEWEST", fewest_for_runs)
    monkeypatch.setitem(written_out._MOST_SCORES, "cpu", 1)
    monkeypatch.setattr(written_out, "_FEWEST_QUERIES", 3)
    graph, arrays = with_gradient(**attrs)
    module = module_of(graph, "cpu")
    results, _ = module({name: from_numpy(array) for name, array in arrays.items()})
    got = dict(zip(graph.outputs, map(to_numpy, results), strict=True))
    assert_close(got, evaluate(graph, arrays).outputs, tolerance=1e-5)
    assert ("cpu_attention(" in module.code) == is_fused
