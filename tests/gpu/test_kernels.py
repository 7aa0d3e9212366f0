"""The forms of operators on a GPU, against numpy's kernels."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from runtime.torch_backend.collectives import Place
from runtime.torch_backend.emit import Target, emit
from runtime.torch_backend.forms.attention.gpu_kernels import chosen_kernel
from runtime.torch_backend.tensors import from_numpy, to_numpy
from shardtune.pytorch.doctor.kernels import attention_errors

LOWEST = float(np.finfo("float32").min)
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def on_gpu(graph, arrays):
    """The outputs, and the code that made them."""
    device = torch.device("cuda", torch.cuda.current_device())
    target = Target(Place((1,), 0), device, {})
    module = emit(graph.nodes, target, {}, [x.name for x in graph.outputs.values()]).module
    inputs = {name: from_numpy(array).to(device) for name, array in arrays.items()}
    return list(map(to_numpy, module(inputs)[0])), module.code


def error_of(found, wanted):
    found, wanted = found.astype("float64"), wanted.astype("float64")
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def attention(dtype, operands=(), queries=12, value_size=8, **attrs):
    rng = np.random.default_rng(0)
    shapes = dict.fromkeys("gq", (2, 4, queries, 8)) | dict.fromkeys("kv", (2, 2, 12, 8))
    shapes |= {name: (*shapes[name][:3], value_size) for name in "gv"}
    arrays = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    documents = np.array([[0] * 5 + [1] * 7, [0] * 9 + [1] * 3])
    extras = {
        "padding": np.arange(12) >= np.array([[0], [7]]),  # The first rows then see no key.
        "mask": documents[:, None, -queries:, None] == documents[:, None, None, :],
    }
    arrays |= {name: extras[name] for name in operands}
    b = Builder()
    g, *inputs = (b.input(name, x.shape, x.dtype) for name, x in arrays.items())
    attrs |= {"operands": operands, "scale": 0.4}
    y, logsumexp = b.apply("Attention", *inputs, **attrs)
    # The gradient gets a result whose memory is in another order, as it does after a collective.
    results = (
        y,
        *b.apply("AttentionGrad", g, y.apply("Concat", axis=0), logsumexp, *inputs, **attrs),
    )
    return b.finish({f"y{index}": each for index, each in enumerate(results)}), arrays


def attention_on_gpu(kernel, dtype, attrs):
    graph, arrays = attention(dtype, **attrs)
    chosen_kernel.cache_clear()
    with sdpa_kernel([BACKENDS[kernel], SDPBackend.MATH]):
        found, code = on_gpu(graph, arrays)
    chosen_kernel.cache_clear()
    wanted = evaluate(graph, arrays).outputs.values()
    return [error_of(*pair) for pair in zip(found, wanted, strict=True)], code


PADDED = {"causal": True, "operands": ("padding",)}
UNMASKED = {
    "all keys": {},
    "causal": {"causal": True, "fill": LOWEST},
    "later queries": {"causal": True, "queries": 4, "offset": 6},
    "narrow values": {"causal": True, "queries": 4, "offset": 6, "value_size": 5},
    "stripes": {"causal": True, "queries": 6, "offset": 3, "stripes": 2, "stride": 6},
}
MASKED = {
    "padding": PADDED,
    "padding and narrow values": PADDED | {"fill": LOWEST, "value_size": 4},
    "padding alone": {"operands": ("padding",)},
    "documents": {"causal": True, "operands": ("padding", "mask")},
    "window": {"causal": True, "window": 3, "fill": -1e4},
    "padded later queries": PADDED | {"queries": 6, "offset": 6},
    "lowest float added": PADDED | {"fill": LOWEST},
    "replaced": PADDED | {"fill": -1e9, "masking": "replace"},
}


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        ("cudnn", "bfloat16"),
        ("flash", "bfloat16"),
        ("efficient", "bfloat16"),
        ("efficient", "float32"),
    ],
)
def test_attention_stays_in_the_kernel_that_pytorch_chooses(gpu_ranks, kernel, dtype):
    for name, attrs in (UNMASKED if kernel == "flash" else UNMASKED | MASKED).items():
        [(errors, code)] = gpu_ranks.run(1, attention_on_gpu, kernel, dtype, attrs)
        assert f"forward('{kernel}'" in code and f"backward('{kernel}'" in code, name
        assert all(x < (1e-5 if dtype == "float32" else 0.02) for x in errors), (name, errors)


def doctors_findings():
    return list(attention_errors(torch.device("cuda", torch.cuda.current_device())))


def test_a_kernels_own_dropout_has_one_mask_for_both_passes(gpu_ranks):
    [findings] = gpu_ranks.run(1, doctors_findings)
    assert sum("dropout" in name for name, *_ in findings) == 2
    for name, kernel, error, tolerance in findings:
        assert kernel in BACKENDS and error < tolerance, name


def long_sums():
    """Each adds up 2,000 terms near 1, where a sum in bfloat16 stops growing at 256."""
    b, count = Builder(), 2000
    arrays = {"x": np.random.default_rng(0).uniform(0.5, 1.5, (count, 1)).astype("bfloat16")}
    arrays["at"] = np.zeros((count, 1), "int64")
    x, at = (b.input(name, each.shape, each.dtype) for name, each in arrays.items())
    place = {"shape": (2, 1), "axis": 0, "size": 2, "offset": 0}
    sums = {
        "rows": x.apply("ScatterAdd", at.reshape((count,)), **place),
        "elements": x.apply("ScatterElementsAdd", at, **place),
        "tuples": x.apply("ScatterNDAdd", at, shape=(2, 1), batch_dims=0),
        "running": x.apply("CumSum", axis=0, exclusive=False, reverse=False),
    }
    found, _ = on_gpu(b.finish(sums), arrays)
    return [float(each.max()) / arrays["x"].astype("float64").sum() for each in found]


def test_long_sums_of_16_bit_terms_are_rounded_once(gpu_ranks):
    assert gpu_ranks.run(1, long_sums) == [pytest.approx([1] * 4, abs=2**-8)]


def product_of_integers():
    b, array = Builder(), np.arange(6).reshape(2, 3)
    x = b.input("x", array.shape, array.dtype)
    return on_gpu(b.finish({"y": x.apply("MatMul", x, transpose_b=True)}), {"x": array})[0][0]


def test_integers_are_multiplied_though_a_gpu_has_no_kernel_for_them(gpu_ranks):
    assert gpu_ranks.run(1, product_of_integers)[0].tolist() == [[5, 14], [14, 50]]


def copy_of(array):
    with torch.device("cuda"):
        return from_numpy(array).tolist()


def test_an_array_keeps_its_values_when_the_default_device_is_a_gpu(gpu_ranks):
    assert gpu_ranks.run(1, copy_of, np.arange(3.0) + 17) == [[17, 18, 19]]
