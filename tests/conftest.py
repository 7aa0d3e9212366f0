import gc
import os
from functools import cache
from pathlib import Path

import pytest
import torch
from alembic.util import pyfiles

from runtime.group import DeviceGroup
from shardtune.training import devices
from shardtune.trials import calibration
from tests.support import simulated_gpu
from tests.support.ranks import Ranks
from tests.support.sampling import mark_unsampled_as_slow
from tests.support.threads import ThreadPool

SLOW = Path(__file__).parent / "slow"


def pytest_configure():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers report that they are used.
    gc.set_threshold(20_000)  # The command line does the same, and for the same reason.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    mark_unsampled_as_slow(items)
    for item in items:
        if SLOW in item.path.parents:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks over all of PyTorch and transformers.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Drawing the report takes a third of a small search, so most quick tests do without it.

    This is a hook, and not a fixture, so that it also covers the fixtures that a module shares.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not (item.get_closest_marker("report") or item.get_closest_marker("slow")):
            patch.setattr("shardtune.api.write_report", lambda *_: None)
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def migrations_loaded_once():
    """Optuna runs the files of all its migrations several times for each study that it opens."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyfiles, "load_module_py", cache(pyfiles.load_module_py))
        yield


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor leave a calibration."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_lines_about_long_work():
    """What a command prints must not depend on the speed of the machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardtune.report.progress._MOST_SILENT_SECONDS", 3600)
        yield


@pytest.fixture
def on_threads(monkeypatch):
    """Searches and runs use devices on threads, default hardware figures and few timed steps."""
    monkeypatch.setattr(devices, "start_group", lambda n, *_, **__: DeviceGroup(ThreadPool(n)))
    monkeypatch.setattr(calibration, "calibrate", calibration.layout_of)
    monkeypatch.setattr("shardtune.trials.timing.step_budget._MOST", 3)
    monkeypatch.setattr("shardtune.trials.retiming._MOST_ROUNDS", 1)
    monkeypatch.setattr(
        "shardtune.trials.timing.steps.DISTURBED_SHARE", 1
    )  # Tests share the cores.


@pytest.fixture(scope="session")
def ranks():
    """Gloo ranks, which all tests share because starting one takes seconds."""
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def gpu_ranks():
    """NCCL ranks on this machine's GPUs or, with a CPU build of PyTorch, on simulated ones."""
    if not torch.cuda.is_available():
        simulated_gpu.build()
    pool = Ranks(on_gpus=True)
    yield pool
    pool.close()


@pytest.fixture
def no_devices(monkeypatch):
    """Fails the test if anything tries to start devices."""
    monkeypatch.setattr(devices, "start_group", lambda *_, **__: pytest.fail("devices started"))
