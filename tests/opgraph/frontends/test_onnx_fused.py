"""onnxruntime's fused operators, with their attributes and optional inputs, against onnxruntime."""

from itertools import count

import numpy as np
import pytest
from onnx import TensorProto

from opgraph.errors import InputError, ModelError
from opgraph.training.step import Training, training_step
from passes.graph.clean_up import clean_up
from passes.graph.fuse_attention import fuse_attention
from tests.support.differences import assert_gradients_match_differences
from tests.support.onnx_files import (
    assert_agrees_with_onnxruntime,
    imported,
    node_model,
    normal,
    outputs_of,
)

_seeds = count()


def r(*shape):
    return normal(*shape, seed=next(_seeds))


def ints(values, dtype="int32"):
    return np.array(values, dtype)


def case(name, op, *operands, others=None, **options):
    """`others` are further operands, by position."""
    given = {**dict(enumerate(operands)), **(others or {})}
    op = op if op == "SimplifiedLayerNormalization" else f"com.microsoft.{op}"
    operands = [given.get(index) for index in range(max(given) + 1)]
    return pytest.param(op, operands, options, id=f"{op.rpartition('.')[2]}-{name}")


X, Q, KV = r(2, 3, 8), r(2, 3, 32), r(2, 3, 16)
PADDING = ints([[1, 1, 1], [0, 1, 1]])
LONG_PADDING = ints([[1, 1, 1, 1, 0], [0, 1, 1, 1, 1]])
IDS = ints([[0, 4, 2], [5, 5, 1]])
ANGLES = r(9, 8)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)


def attention(name, others=None, **options):
    operands = X, r(8, 24) / 3, r(24)
    return case(name, "Attention", *operands, others=others, num_heads=2, **options)


def multi_head(name, others=None, **options):
    operands = X, r(2, 5, 8), r(2, 5, 12)
    return case(name, "MultiHeadAttention", *operands, others=others, num_heads=2, **options)


def grouped(name, others=None, past=0, new=3, size=8, lengths=None, total=None, **options):
    total = total or past + new
    given = {5: ints(lengths or [total] * 2) - 1, 6: ints(total)}
    rows = len(given[5])
    given |= {3: r(rows, 2, past, size), 4: r(rows, 2, past, size)} if past else {}
    operands = (r(rows, new, heads * size) for heads in (4, 2, 2))
    options = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **options}
    return case(name, "GroupQueryAttention", *operands, others=given | (others or {}), **options)


def embedding(name, others=None, **options):
    given = {2: r(6, 8), 3: r(5, 8), 5: r(8), 6: r(8), **(others or {})}
    return case(name, "EmbedLayerNormalization", IDS, others=given, **{"outputs": 3, **options})


ROTARY = {7: COS, 8: SIN}
OWN_KEYS = {1: r(2, 3, 8), 2: r(2, 3, 8)}
CACHES = {6: r(2, 2, 2, 4), 7: r(2, 2, 2, 4)}
CASES = [
    attention("scale", scale=0.3),
    attention("causal", unidirectional=1),
    attention("ends", {3: ints([3, 2])}),
    attention("ends-and-starts", {3: ints([3, 2, 1, 0])}),
    attention("padding", {3: PADDING}, mask_filter_value=-2.0),
    attention("causal-padding", {3: PADDING}, unidirectional=1),
    attention("row-of-padding", {3: PADDING * ints([[1], [0]])}),
    attention("mask-of-one-column", {3: ints([[1], [1]])}),
    attention("mask-of-pairs", {3: (r(2, 3, 3) > -0.5).astype("int32")}),
    attention("bias", {5: r(1, 2, 3, 3)}),
    attention("past", {3: LONG_PADDING, 4: r(2, 2, 2, 2, 4)}, unidirectional=1, outputs=2),
    attention("empty-past", {4: r(2, 2, 2, 0, 4)}, unidirectional=1, outputs=2),
    attention("wide-values", {1: r(8, 28), 2: r(28)}, qkv_hidden_sizes=[8, 8, 12]),
    multi_head("bias", {3: r(28)}, scale=0.2),
    multi_head("padding", {4: LONG_PADDING, 5: r(2, 1, 3, 5)}),
    multi_head("ends", {4: ints([5, 2])}, mask_filter_value=-3.0),
    multi_head("mask-of-pairs", {4: (r(2, 3, 5) > -0.5).astype("int32")}),
    multi_head("causal", OWN_KEYS, unidirectional=1),
    multi_head("causal-across", unidirectional=1),
    multi_head("causal-padding", {**OWN_KEYS, 4: PADDING}, unidirectional=1),
    multi_head("past", {**OWN_KEYS, 3: r(24), **CACHES}, unidirectional=1, outputs=3),
    multi_head("scores", {**OWN_KEYS, 4: LONG_PADDING, **CACHES}, outputs=4),
    multi_head("cached-encoder", {1: r(2, 2, 5, 4), 2: r(2, 2, 5, 4), 3: r(24)}),
    grouped("prompt", scale=0.2),
    grouped("padded-prompt", lengths=[3, 2]),
    grouped("both-ways", causal=0),
    grouped("packed", {0: r(2, 3, 64), 1: None, 2: None}),
    grouped("token", past=4, new=1),
    grouped("tokens-of-two-lengths", past=4, new=1, lengths=[5, 3]),
    grouped("second-prompt", past=4, lengths=[7]),
    grouped("prompt-into-a-buffer", past=6, total=3),
    grouped("window", past=4, lengths=[7], local_window_size=2),
    grouped("softcap", softcap=0.7),
    grouped("smooth", smooth_softmax=1),
    grouped("sink", {11: r(4)}),
    grouped("bias", {10: r(1, 4, 1, 5)}, past=4, new=1),
    grouped("bias-with-a-buffer", {10: r(1, 4, 3, 3)}, past=6, total=3),
    grouped("scores", qk_output=1, outputs=4, past=4, new=1),
    grouped("weights", qk_output=2, outputs=4),
    grouped("rotary", ROTARY, size=16, do_rotary=1),
    grouped("rotary-in-part", ROTARY, size=32, do_rotary=1, rotary_interleaved=1),
    grouped("rotary-token", ROTARY, past=4, new=1, size=16, lengths=[5, 3], do_rotary=1),
    grouped(
        "positions", {**ROTARY, 9: ints([[7], [2]], "int64")}, past=4, new=1, size=16, do_rotary=1
    ),
    case("plain", "RotaryEmbedding", Q, IDS.astype("int64"), COS, SIN),
    case("offset", "RotaryEmbedding", Q, ints([4], "int64"), COS, SIN, interleaved=1),
    case("heads", "RotaryEmbedding", r(2, 2, 3, 16), IDS.astype("int64"), COS, SIN, scale=2.0),
    case(
        "in-part",
        "RotaryEmbedding",
        *(r(2, 3, 48), IDS.astype("int64"), COS, SIN),
        num_heads=2,
        rotary_embedding_dim=16,
    ),
    embedding("plain", outputs=2),
    embedding("segments", {1: IDS % 2, 4: r(2, 8), 7: PADDING[:, ::-1].copy()}, epsilon=0.1),
    embedding("padded-at-the-start", {7: PADDING}),
    embedding("positions", {8: IDS % 5}),
    embedding("shared-positions", {8: IDS[:1] % 5}),
    case("plain", "SkipLayerNormalization", X, r(2, 3, 8), r(8), epsilon=0.1),
    case("all", "SkipLayerNormalization", X, r(3, 8), r(8), r(8), r(8), outputs=[0, 3]),
    case("plain", "SkipSimplifiedLayerNormalization", X, r(1, 3, 8), r(8), epsilon=0.1),
    case("all", "SkipSimplifiedLayerNormalization", X, r(2, 3, 8), r(8), r(8), outputs=[0, 3]),
    case("axis", "SimplifiedLayerNormalization", X, r(3, 8), axis=1, epsilon=0.1, outputs=2),
    case("plain", "BiasGelu", X, r(8)),
    case("plain", "FastGelu", X),
    case("bias", "FastGelu", X, r(8)),
    case("plain", "Gelu", X),
    case("plain", "QuickGelu", X),
    case("silu", "QuickGelu", X, alpha=1.0),
    case("alpha", "FusedMatMul", X, r(8, 5), alpha=0.5),
    case("transposed", "FusedMatMul", X, r(2, 5, 3), transA=1, transB=1),
    case("vector", "FusedMatMul", X, r(8), transB=1),
    case("batch", "FusedMatMul", r(3, 2, 4, 5), r(5, 2, 4, 6), transBatchA=1, transBatchB=1),
    case("both", "FusedMatMul", r(5, 2, 3), r(2, 5, 6), transBatchA=1, transA=1, transBatchB=0),
    case("relu", "FusedGemm", r(3, 4), r(5, 4), r(5), transB=1, alpha=0.5, activation="Relu"),
    case("leaky", "FusedGemm", r(3, 4), r(4, 5), activation="LeakyRelu", activation_alpha=0.3),
    case(
        "clip",
        "FusedConv",
        *(r(1, 2, 5, 5), r(3, 2, 3, 3), r(3), r(1, 3, 5, 5)),
        pads=[1] * 4,
        activation="Clip",
        activation_params=[-1.0, 2.0],
    ),
    case(
        "hard-sigmoid",
        "FusedConv",
        *(r(1, 2, 5, 5), r(3, 2, 3, 3)),
        activation="HardSigmoid",
        activation_params=[0.3, 0.4],
    ),
]


@pytest.mark.parametrize(("op", "operands", "options"), CASES)
def test_node_agrees_with_onnxruntime(op, operands, options, tmp_path):
    model, inputs = node_model(op, operands, **options)
    for scores in model.graph.output[3:]:  # onnxruntime does not infer their type.
        scores.type.tensor_type.elem_type = TensorProto.FLOAT
    assert_agrees_with_onnxruntime(model, inputs, tmp_path)


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        attention("past", {4: r(2, 2, 2, 2, 4)}, unidirectional=1),
        grouped("sink", {11: r(4)}, past=4, new=1, lengths=[5, 3], outputs=1),
        embedding("plain", outputs=1),
    ],
)
def test_gradients(op, operands, options, tmp_path):
    model, inputs = node_model(op, operands, **options)
    assert_gradients_match_differences(imported(model, tmp_path, inputs), inputs)


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [attention("padding", {3: ints([3, 2])}), multi_head("plain"), grouped("prompt")],
)
def test_attention_can_be_fused_again(op, operands, options, tmp_path):
    model, inputs = node_model(op, operands, **options)
    graph = fuse_attention(clean_up(imported(model, tmp_path, inputs)))
    assert "Attention" in {node.op.name for node in graph.nodes}


def test_rotary_tables_are_not_trained(tmp_path):
    op, operands, options = grouped("", {**ROTARY, 11: r(4)}, size=16, do_rotary=1).values
    model, inputs = node_model(op, operands, stored=[7, 8, 11], **{**options, "outputs": 1})
    step = training_step(imported(model, tmp_path, inputs), Training("mse"))
    assert set(step.gradients) == {"x11"}


def test_a_total_length_that_shapes_the_cache_is_guarded(tmp_path):
    op, operands, options = grouped("", past=4, new=1).values
    model, inputs = node_model(op, operands, **options)
    with pytest.raises(InputError, match="the value of 'x6'"):
        outputs_of(imported(model, tmp_path, inputs), **{**inputs, "x6": ints(4)})


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        attention("rotary", do_rotary=1),
        attention("buffer", {6: ints([2])}),
        multi_head("beams", {9: ints([[[0]]])}),
        grouped("quantised-cache", {12: r(1)}),
        grouped("quantised-cache-by-name", k_quant_type="PER_TENSOR"),
        case("activation", "FusedGemm", r(3, 4), r(4, 5), activation="ScaledTanh"),
    ],
)
def test_what_is_not_read_is_refused(op, operands, options, tmp_path):
    model, inputs = node_model(op, operands, **options)
    with pytest.raises(ModelError, match="is not supported"):
        imported(model, tmp_path, inputs)
