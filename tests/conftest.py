import pytest

from runtime.group import DeviceGroup
from shardtune.training import devices
from shardtune.trials import calibration
from tests.support.ranks import Ranks
from tests.support.threads import ThreadPool


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor leave a calibration."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("RAY_ADDRESS", raising=False)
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


@pytest.fixture
def no_devices(monkeypatch):
    """Fails the test if anything tries to start devices."""
    monkeypatch.setattr(devices, "start_group", lambda *_, **__: pytest.fail("devices started"))
