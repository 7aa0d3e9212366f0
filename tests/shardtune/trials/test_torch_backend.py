"""`--backend torch` and `--accelerator cuda`. tests/cluster has the cases that need Ray."""

import sys

import numpy as np
import pytest
import torch

import shardtune
from opgraph.ops.fused import FUSED
from passes.compile import compile_plan
from runtime.group import NUMPY, Backend, DeviceGroup
from runtime.ray_backend.torch_actor import gpu_index
from shardtune.storage.runs.reader import RunFolder
from shardtune.training import devices
from shardtune.trials import calibration, check
from tests.support.cli import refusal
from tests.support.threads import ThreadPool
from tests.support.torch_pool import TorchPool

SIZES = {"batch": 32, "width": 64, "hidden": 256}
TORCH = Backend("torch")


@pytest.fixture
def started(on_threads, monkeypatch, ranks):
    """The backend of each group of devices that starts."""
    backends = []

    def start(size, address, transport, index=0, groups=1, backend=NUMPY):
        backends.append(backend)
        return DeviceGroup(TorchPool(ranks, size) if backend == TORCH else ThreadPool(size))

    monkeypatch.setattr(devices, "start_group", start)
    return backends


def search(out, **options):
    options = {"dims": SIZES, "train": True, "optimizer": "adam", "trials": 3} | options
    return shardtune.search("mlp", 2, out=out, **options)


def test_a_run_is_searched_and_trained_on_its_own_backend(started, tmp_path):
    results = search(tmp_path / "torch", backend="torch").results
    assert set(results["status"]) == {"ok"} and set(results["backend"]) == {"torch"}
    assert list(results["peak_bytes"]) == pytest.approx(list(results["predicted_peak_bytes"]), 0.1)
    assert set(search(tmp_path / "numpy", trials=1).results["backend"]) == {"numpy"}
    rng, losses, fused = np.random.default_rng(0), [], []
    batch = {name: rng.normal(size=(32, 64)) for name in ("x", "labels")}
    for name in ("torch", "numpy"):
        with shardtune.load(tmp_path / name) as run:
            losses.append(run.train([batch] * 4))
        nodes = compile_plan(RunFolder(tmp_path / name).plan(0)).program.graph.nodes
        fused.append(any(node.op is FUSED for node in nodes))
    np.testing.assert_allclose(*losses, rtol=1e-5)
    assert started == [TORCH, NUMPY] * 2 and fused == [False, True]
    with pytest.raises(shardtune.Error, match="backend was torch, now numpy"):
        search(tmp_path / "torch", backend="numpy")


def test_bfloat16_is_checked_widened(started, tmp_path):
    results = search(tmp_path, backend="torch", dtype="bfloat16", trials=2).results
    assert set(results["status"]) == {"ok"}
    assert (results["max_error"] < 1e-4).all() and results["precision_error"].between(
        1e-4, 0.05
    ).all()


def test_an_error_that_may_be_rounding_is_checked_in_float64(started, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "TOLERANCE", 0.0)
    results = search(tmp_path, backend="torch", trials=2).results
    assert set(results["status"]) == {"ok"} and (results["float64_error"] < 1e-8).all()


def test_each_backend_has_its_own_calibration(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    measured = []
    monkeypatch.setattr(
        calibration, "calibrate", lambda g: measured.append(g) or calibration.layout_of(g)
    )
    with DeviceGroup(ThreadPool(2)) as group:
        for group.pool.backend in (NUMPY, TORCH, Backend("torch", "cuda"), NUMPY, TORCH):
            calibration.calibrate_cached(group, "auto")
    assert len(measured) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--backend torch --transport ray", "--transport ray is for --backend numpy"),
        ("--backend torch --device-profile ascend", "ascend is for --backend numpy"),
        ("--backend numpy --accelerator cuda", "needs --backend torch"),
        ("--accelerator cuda --predict-only", "give their --cluster"),
    ],
)
def test_options_that_do_not_go_together_are_refused(no_devices, tmp_path, options, cause):
    assert cause in refusal("search", "mlp", "--devices=2", "--out", tmp_path, *options.split())


def test_too_few_gpus_are_refused_before_ray_starts(no_devices, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    out, cause = tmp_path / "out", "so 4 in all, but PyTorch sees 3"
    cuda = "--accelerator=cuda"
    assert cause in refusal("search", "mlp", "--devices=2", "--parallel=2", cuda, "--out", out)
    assert cause in refusal("calibrate", "--devices=4", cuda, "--output", out)
    assert not out.exists()


def test_without_torch_the_message_names_the_extra(no_devices, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    message = refusal("search", "mlp", "--devices=2", "--backend=torch", "--out", tmp_path)
    assert "pip install 'shardtune[torch]'" in message


@pytest.mark.parametrize(
    ("assigned", "visible", "index"), [("5", "5", 0), ("5", "4,5", 1), ("2", None, 2)]
)
def test_a_device_uses_the_gpu_that_ray_assigned(assigned, visible, index):
    assert gpu_index(assigned, visible) == index
