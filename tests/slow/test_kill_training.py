"""Kills a training's driver or one of its devices at random moments, and repeats the command.

The losses must be exactly those of an unbroken run. Then Ctrl-C and SIGTERM must each leave a
checkpoint, and one from 2 devices must continue on 3 devices and in a pipeline.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import pytest

import shardtune
from shardtune.storage.checkpoints.format import has_manifest, read_manifest
from shardtune.storage.location import locate

STEPS, EVERY, KILLS = 600, 3, 20
PLANS = {
    "two": {"devices": 2, "with_passes": ["shard-optimizer"]},
    "three": {"devices": 3},
    "pipeline": {"devices": 2, "stages": 2, "micro_batches": 2},
}


def model() -> object:
    """With dropout, every loss depends on the random state too."""
    b = shardtune.Builder()
    x = b.input("x", (12, 16))
    for layer in range(2):
        with b.scope(f"layers.{layer}"):
            x = b.dropout((x @ b.weight(f"up{layer}", (16, 40))).apply("Tanh"), 0.2)
            x = x @ b.weight(f"down{layer}", (40, 16))
    return b.finish({"y": x})


class Training:
    """One `shardtune run`, in a process group of its own, as a shell would start it."""

    def __init__(self, name: str, steps: int, plan: str = "two", every: int = EVERY) -> None:
        self._name, self._log = name, Path(f"{name}.log")
        trial = len(shardtune.load(plan).results) - 1
        words = (
            f"run {plan} --trial {trial} --inputs batch.npz --outputs {name}.npz --steps {steps} "
            f"--lr 1e-3 --clip-norm 1 --checkpoint {name} --checkpoint-every {every}"
        )
        with self._log.open("w") as log:
            command = [sys.executable, "-m", "shardtune", *words.split()]
            self.driver = subprocess.Popen(command, stdout=log, stderr=log, process_group=0)

    @property
    def saved_steps(self) -> int:
        folder = locate(self._name)
        return len(read_manifest(folder).contents.history.losses) if has_manifest(folder) else 0

    @property
    def output(self) -> str:
        return self._log.read_text()

    def wait_for(self, condition: Callable[[], object]) -> None:
        while not condition():
            assert self.driver.poll() is None, f"it ended early:\n{self.output}"
            time.sleep(0.05)

    def wait_for_a_save(self, most_seconds: float = float("inf")) -> None:
        before, deadline = self.saved_steps, time.monotonic() + most_seconds
        self.wait_for(lambda: self.saved_steps > before or time.monotonic() > deadline)

    def devices(self) -> list[psutil.Process]:
        children = psutil.Process(self.driver.pid).children(recursive=True)
        return [x for x in children if "DeviceActor" in str(x.as_dict(["cmdline"])["cmdline"])]

    def losses(self) -> np.ndarray:
        assert self.driver.wait() == 0, self.output
        return np.load(f"{self._name}.npz")["losses"]


def with_kills(kills: int, rng: random.Random) -> np.ndarray:
    """A device's loss does not end the command, so only the driver's is followed by another."""
    victims = (["driver", "device", "driver", "device", "starting driver"] * kills)[:kills]
    rng.shuffle(victims)
    training, start_up = Training("killed", STEPS), 5.0
    for victim in victims:
        began = time.monotonic()
        if victim == "starting driver":  # A quicker start must not use up the steps.
            training.wait_for_a_save(rng.uniform(0, start_up))
        else:
            training.wait_for_a_save()
            start_up = time.monotonic() - began
            time.sleep(rng.uniform(0, 0.1))
        assert training.driver.poll() is None, f"it ended early:\n{training.output}"
        if victim == "device":
            restarts = training.output.count("starting the devices again")
            rng.choice(training.devices()).kill()
            training.wait_for(
                lambda x=training, n=restarts: x.output.count("starting the devices again") > n
            )
        else:
            training.driver.kill()
            training.driver.wait()
            training = Training("killed", STEPS)
    return training.losses()


def with_signals() -> np.ndarray:
    """No checkpoint is due, so each one is the signal's. A terminal signals the whole group."""
    for number in (signal.SIGINT, signal.SIGTERM):
        training = Training("signalled", STEPS, every=STEPS)
        before = training.saved_steps
        training.wait_for(lambda x=training: "loss" in x.output)
        os.killpg(training.driver.pid, number)
        training.driver.wait()
        assert before < training.saved_steps < STEPS, training.output
    return Training("signalled", STEPS, every=STEPS).losses()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The losses of a run that nothing disturbs. The tests work in the folder of its plans."""
    # A shell ignores Ctrl-C in a background job, and the job's children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.chdir(tmp_path_factory.mktemp("training")):
        x, labels = np.random.default_rng(0).standard_normal((2, 12, 16), np.float32)
        np.savez("batch.npz", x=x, labels=labels)
        common = {"train": True, "loss": "mse", "optimizer": "adamw", "predict_only": True}
        for name, plan in PLANS.items():
            shardtune.search(f"{__file__}:model", out=name, trials=2, **common, **plan)
        yield Training("unbroken", STEPS, every=STEPS).losses()
    signal.signal(signal.SIGINT, before)


def test_kills_change_no_loss(unbroken):
    np.testing.assert_array_equal(with_kills(KILLS, random.Random(0)), unbroken)


def test_signals_leave_a_checkpoint_and_change_no_loss(unbroken):
    np.testing.assert_array_equal(with_signals(), unbroken)


def test_a_checkpoint_continues_under_other_plans(unbroken):
    for steps, plan in zip((10, 20, 30), PLANS, strict=True):
        losses = Training("moved", steps, plan).losses()
        np.testing.assert_allclose(losses, unbroken[:steps], rtol=1e-4)
