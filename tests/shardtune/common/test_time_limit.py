import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from shardtune.common.time_limit import TimeIsUp, time_limit


def soon():
    return time_limit(time.monotonic() + 0.05)


def dawdle():
    for _ in range(1000):
        time.sleep(0.01)


def test_a_wait_is_interrupted_and_the_handler_is_put_back():
    before = signal.getsignal(signal.SIGURG)
    with pytest.raises(TimeIsUp), soon():
        time.sleep(10)
    assert signal.getsignal(signal.SIGURG) == before


def test_another_thread_is_interrupted():
    def work():
        with soon():
            dawdle()

    with ThreadPoolExecutor() as threads:
        assert isinstance(threads.submit(work).exception(), TimeIsUp)


def test_it_is_raised_again_if_swallowed_but_lets_the_block_clean_up():
    steps = []
    with pytest.raises(TimeIsUp), soon():
        try:
            with suppress(KeyboardInterrupt):
                dawdle()
            dawdle()
            steps.append("went on")
        finally:
            time.sleep(0.2)
            steps.append("cleaned up")
    assert steps == ["cleaned up"]


def test_an_import_is_not_left_half_done(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(0.2)\nwhole = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TimeIsUp), soon():
        __import__("slow_to_import")
        dawdle()
    assert sys.modules.pop("slow_to_import").whole
