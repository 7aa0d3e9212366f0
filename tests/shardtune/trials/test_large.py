"""Models that no process may hold whole. They are small here, and so are the blocks and budgets."""

import hashlib
import os
import tempfile
import threading
import time
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import shardtune
from opgraph.ir.sources import FileRange, LocalFile
from runtime.collectives import flat
from runtime.execution import executor
from runtime.system import spool
from shardtune.common import digests
from shardtune.trials.check import Checker
from tests.support.threads import ThreadPool

WIDTH, LAYERS = 256, 12
WEIGHT_BYTES = LAYERS * WIDTH * WIDTH * 4
RNG = np.random.default_rng(0)
BATCH = {name: RNG.standard_normal((4, WIDTH), np.float32) for name in ("x", "labels")}


@pytest.fixture
def model(tmp_path):
    """Its weights are external data."""
    names = ["x", *(f"h{layer}" for layer in range(LAYERS))]
    nodes = [
        helper.make_node("MatMul", [names[layer], f"w{layer}"], [names[layer + 1]])
        for layer in range(LAYERS)
    ]
    values = np.random.default_rng(1).standard_normal((LAYERS, WIDTH, WIDTH), np.float32) / 16
    weights = [numpy_helper.from_array(each, f"w{layer}") for layer, each in enumerate(values)]
    ends = ([helper.make_tensor_value_info(name, 1, (4, WIDTH))] for name in ("x", names[-1]))
    proto = helper.make_model(helper.make_graph(nodes, "chain", *ends, weights))
    onnx.save(proto, tmp_path / "chain.onnx", save_as_external_data=True, location="chain.data")
    return tmp_path / "chain.onnx"


@pytest.fixture
def search(model, tmp_path, monkeypatch, on_threads):
    """On 4 devices, none of which has room for the weights."""
    monkeypatch.setattr("shardtune.trials.reference._WORKING_BYTES", 0)
    monkeypatch.setattr("shardtune.trials.comparing._BLOCK_ELEMENTS", 1 << 14)
    monkeypatch.setattr(spool.Spool.__init__, "__defaults__", (0,))
    monkeypatch.setattr(ThreadPool, "room", WEIGHT_BYTES * 15 // 16)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    options = {"train": True, "loss": "mse", "trials": 3, "micro_batches": 1, "stages": 1}
    return lambda: shardtune.search(model, 4, out=tmp_path / "run", inputs=BATCH, **options)


def on_driver():
    return not threading.current_thread().name.startswith("device")


@pytest.mark.parametrize("shares_files", [True, False])
def test_a_model_that_no_device_holds_is_searched_trained_and_saved(
    shares_files, search, model, tmp_path, monkeypatch
):
    stamp, load, readers = LocalFile.stamp, FileRange.load, set()

    def noting(source, shape):
        readers.update([] if on_driver() else [source.path.suffix])
        return load(source, shape)

    monkeypatch.setattr(FileRange, "load", noting)
    if not shares_files:
        monkeypatch.setattr(LocalFile, "stamp", lambda file: stamp(file) if on_driver() else None)
    with search() as run:
        assert list(run.results["status"]) == ["over_memory", "over_memory", "ok"]
        assert "above the limit of 2.8" in run.results["error"][0]
        assert not list((tmp_path / "temporary").iterdir())
        run.train([BATCH], save_model=tmp_path / "trained.onnx")
    assert readers == ({".data", ".spool"} if shares_files else set())

    before, after = (
        [numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer]
        for path in (model, tmp_path / "trained.onnx")
    )
    hidden = np.linalg.multi_dot([BATCH["x"], *before[:-1]])
    gradient = hidden.T @ (hidden @ before[-1] - BATCH["labels"]) * 2 / hidden.size
    np.testing.assert_allclose(after[-1], before[-1] - 0.01 * gradient, atol=1e-7)


def test_a_broken_collective_is_a_mismatch_though_float64_does_not_fit(search, monkeypatch):
    def losing_a_little(node, x, out, *arguments):
        planned = flat.schedule(node, x, out, *arguments)
        planned.calls.append(lambda: np.multiply(out, 0.999, out=out))
        return planned

    mapped, mappers = spool._mapped, set()
    monkeypatch.setattr(executor, "schedule", losing_a_little)
    monkeypatch.setattr(spool, "_LEAST_MAPPED", 1 << 10)
    monkeypatch.setattr(spool, "_mapped", lambda size: mappers.add(on_driver()) or mapped(size))
    row = search().results.iloc[2]
    assert row["status"] == "mismatch"
    assert "in float64 too" in row["error"]
    assert mappers == {True, False}


def test_the_reference_holds_few_weights_at_a_time(search, monkeypatch):
    def traced(workload):
        tracemalloc.start()
        try:
            Checker(workload).close()
            raise StopIteration(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()

    monkeypatch.setattr("shardtune.api.Checker", traced)
    with pytest.raises(StopIteration) as peak:
        search()
    assert peak.value.value < WEIGHT_BYTES / 4


def test_a_large_file_is_hashed_again_only_if_it_changed(tmp_path, monkeypatch):
    file, calls, digest = tmp_path / "weights", [], digests._digest_of
    monkeypatch.setattr(digests, "_LEAST_BYTES", 0)
    monkeypatch.setattr(digests, "_digest_of", lambda *x: calls.append(x) or digest(*x))

    def digests_of(content):
        file.write_bytes(content)
        os.utime(file, ns=(0, 0))  # as a copy that keeps its times would
        while not digests._Stamp.of(file).is_settled:
            time.sleep(0.02)
        return {digests.digest_of_files([file]) for _ in range(3)}

    for number, content in enumerate((b"one", b"two"), 1):
        assert digests_of(content) == {hashlib.sha256(hashlib.sha256(content).digest()).hexdigest()}
        assert len(calls) == number
