"""Attention over cached keys, whose mask is as long as the cache and the new tokens together."""

import onnx
import pytest

import shardtune
from tests.support.onnx_files import model_of, normal, onnxruntime_outputs
from tests.support.plans import assert_close

MODEL = model_of(
    """(float[b,t] mask, float[b,s,6] x, float[b,p,6] past) => (float[] y, float[] keys) {
        new = MatMul(x, w) keys = Concat<axis=1>(past, new) across = Transpose<perm=[0,2,1]>(keys)
        scores = MatMul(x, across) bias = Unsqueeze(mask, one) masked = Add(scores, bias)
        weights = Softmax(masked) y = MatMul(weights, keys) }""",
    w=normal(6, 6),
    one=[1],
)


def batch(b, s, p, t=None):
    return {"mask": normal(b, t or p + s), "x": normal(b, s, 6), "past": normal(b, p, 6, seed=1)}


@pytest.fixture
def search(tmp_path, on_threads):
    onnx.save(MODEL, path := tmp_path / "decoder.onnx")
    return lambda **options: shardtune.search(
        path, 2, out=tmp_path / "run", trials=5, sampler="random", **options
    )


def assert_right(run, inputs):
    assert set(run.results["status"]) == {"ok"}
    for trial in run.results["trial"]:
        assert_close(run.execute(inputs, trial), onnxruntime_outputs(MODEL, **inputs))


def test_a_fixed_cache_may_be_empty(search):
    with pytest.raises(shardtune.ModelError, match="drop --dynamic p"):
        search(inputs=batch(2, 3, 0), dynamic=["p"])
    with search(dims={"b": 2, "s": 3, "p": 0, "t": 3}) as run:
        assert_right(run, batch(2, 3, 0))


def test_the_masks_size_follows_from_the_others(search):
    with search(inputs=batch(5, 3, 2), dynamic=["b", "s", "p", "t"]) as run:  # b equals t by chance
        assert_right(run, batch(3, 1, 6))
        with pytest.raises(shardtune.InputError, match=r"\[3, 6\], but \[b, p \+ s\] is needed"):
            run.execute(batch(3, 1, 6, t=6))
