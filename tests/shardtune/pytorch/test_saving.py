"""A sharded module's checkpoints, and their exchange with `run.train`. The run is a stored one."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import shardtune
from shardtune import DivergedError, OptionError, RunError
from shardtune.storage.checkpoints.reader import StoredTensors
from shardtune.storage.checkpoints.writer import reserved
from shardtune.storage.location import locate

FIXTURES = Path(__file__).parents[2] / "fixtures/format-2"
DATA = dict(np.load(FIXTURES / "pytorch.npz"))
BATCHES = [{"ids": x, "labels": y} for x, y in zip(DATA["ids"], DATA["labels"], strict=True)]


def build(frozen=()):
    model = runpy.run_path(FIXTURES / "model.py")["build"]()
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    return model


def shard(model=None, trial=0, **options):
    return shardtune.parallelize(model or build(), FIXTURES / "pytorch", trial, **options)


def take_steps(sharded, optimizer, batches):
    losses = []
    for batch in batches:
        tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
        losses.append(sharded.train_step(**tensors).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_trainer_goes_on_from_the_others_optimizer_state(on_threads, tmp_path):
    def on_devices(batches):
        with shardtune.load(folder, model=f"{FIXTURES}/model.py:build") as run:
            return list(run.train(batches, 1, checkpoint=tmp_path / "ck"))

    folder, sharded = shutil.copytree(FIXTURES / "pytorch", tmp_path / "run"), shard()
    losses, optimizer = on_devices(BATCHES[:2]), torch.optim.AdamW(sharded.parameters(), 0.5)
    sharded.load(tmp_path / "ck", optimizer)
    losses += take_steps(sharded, optimizer, BATCHES[2:4])
    sharded.save(tmp_path / "ck", optimizer, {"epoch": (1, 2)})
    np.testing.assert_allclose(losses + on_devices(BATCHES[4:]), DATA["train"], rtol=1e-4)
    assert sharded.load(tmp_path / "ck", optimizer) == {"epoch": (1, 2)}
    assert {state["step"].item() for state in optimizer.state.values()} == {6}


def test_a_scheduler_and_a_generator_go_on(tmp_path):
    def start():
        optimizer = torch.optim.SGD(sharded.parameters(), 1.0)
        return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2], 0.5)

    sharded, generator = shard(), torch.get_rng_state()
    optimizer, scheduler = start()
    sharded.save(tmp_path, optimizer, {"scheduler": scheduler.state_dict(), "rng": generator})
    optimizer, scheduler = start()
    extra = sharded.load(tmp_path, optimizer)
    scheduler.load_state_dict(extra["scheduler"])
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.5 and torch.equal(extra["rng"], generator)


def test_a_save_that_is_refused_leaves_the_checkpoint(tmp_path):
    sharded = shard()
    sharded.save(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(OptionError, match=r"`extra`\['f'\] is a function"):
        sharded.save(tmp_path, extra={"f": build})
    with reserved(locate(tmp_path)), pytest.raises(RunError, match="another training is writing"):
        sharded.save(tmp_path)
    sharded.hidden.weight.detach().mul_(float("nan"))
    with pytest.raises(DivergedError, match=r"'hidden\.weight' is no longer finite"):
        sharded.save(tmp_path)
    assert contents(tmp_path) == before


def test_save_pretrained_refuses_a_uri_and_weights_that_are_not_finite(tmp_path):
    model, saved = build(), []
    type(model).save_pretrained = lambda _, folder, state_dict: saved.append(folder)
    model.register_buffer("mask", torch.tensor(-torch.inf))
    shard(model).save_pretrained(tmp_path)
    with pytest.raises(OptionError, match="not a path on this machine"):
        model.save_pretrained("s3://bucket/model")
    model.table.weight.detach().mul_(float("nan"))
    with pytest.raises(DivergedError, match=r"'table\.weight' is no longer finite"):
        model.save_pretrained(tmp_path)
    assert saved == [str(tmp_path)]


def test_a_format_1_checkpoint_of_our_devices_continues_in_pytorch():
    """It has neither the frozen layer nor a fingerprint of it."""
    sharded = shard()
    optimizer = torch.optim.AdamW(sharded.parameters(), 0.01)
    sharded.load(FIXTURES / "checkpoint-train", optimizer)
    losses = take_steps(sharded, optimizer, BATCHES[3:])
    np.testing.assert_allclose(losses, DATA["train"][3:], rtol=1e-4)
    sharded.frozen.requires_grad_(True)
    with pytest.raises(RunError, match=r"it lacks 'frozen\.weight'"):
        sharded.load(FIXTURES / "checkpoint-train")


def test_names_must_match_both_ways(tmp_path):
    model = build()
    model.register_buffer("more", torch.ones(2))
    larger, smaller = shard(model), shard()
    larger.save(tmp_path / "larger")
    smaller.save(tmp_path / "smaller")
    for load in (smaller.load, lambda folder: shard(weights=folder)):
        with pytest.raises(RunError, match="it has 'more', which this model lacks"):
            load(tmp_path / "larger")
    with pytest.raises(RunError, match="it lacks 'more'"):
        larger.load(tmp_path / "smaller")


def test_a_frozen_base_is_left_out_and_recognised(tmp_path):
    def stored():
        return {name for name in StoredTensors.open(tmp_path).shapes if name.endswith(".weight")}

    sharded = shard(build(["hidden", "table"]))
    sharded.save(tmp_path)
    assert stored() == {"norm.weight"}
    other = build(["hidden", "table"])
    nn.init.ones_(other.hidden.weight)
    for load in (lambda: shard(other, weights=tmp_path), lambda: shard(other).load(tmp_path)):
        with pytest.raises(RunError, match=r"another base model.*'hidden\.weight'"):
            load()
    sharded.hidden.weight.data.add_(1)
    sharded.save(tmp_path)
    assert stored() == {"norm.weight", "hidden.weight"}
    # A weight that came from a checkpoint must stay in the one that replaces it.
    shard(build(["hidden", "table"]), weights=tmp_path).save(tmp_path)
    fresh = shard(build(["hidden", "table"]))
    fresh.load(tmp_path)
    torch.testing.assert_close(fresh.full_state_dict(), sharded.full_state_dict(), rtol=0, atol=0)
    fresh.save(tmp_path, with_base=True)
    fresh.save(tmp_path)
    assert len(stored()) == 4


def test_our_devices_use_and_keep_a_frozen_weight_that_was_changed(on_threads, tmp_path):
    sharded = shard()
    sharded.frozen.weight.data.mul_(-1)
    optimizer = torch.optim.AdamW(sharded.parameters(), 0.01)
    take_steps(sharded, optimizer, BATCHES[:1])
    sharded.save(tmp_path / "ck", optimizer)
    folder = shutil.copytree(FIXTURES / "pytorch", tmp_path / "run")
    options = {"checkpoint": tmp_path / "ck", "checkpoint_every": 1}
    with shardtune.load(folder, model=f"{FIXTURES}/model.py:build") as run:
        losses = run.train(BATCHES[1:4], 1, tmp_path / "m.safetensors", **options)
    np.testing.assert_allclose(losses, take_steps(sharded, optimizer, BATCHES[1:4]), rtol=1e-4)
    for path in ("ck", "m.safetensors"):
        found = StoredTensors.open(tmp_path / path).read("frozen.weight")
        np.testing.assert_array_equal(found, -build().frozen.weight)


def test_weights_that_were_trained_and_then_frozen_are_stored(tmp_path):
    model = shard()
    take_steps(model, torch.optim.SGD(model.parameters(), 0.1), BATCHES[:1])
    for frozen in (model.hidden, model.table):
        frozen.requires_grad_(False)
    shard(model).save(tmp_path)
    assert {"hidden.weight", "table.weight"} <= StoredTensors.open(tmp_path).shapes.keys()


class Counting(nn.Module):
    seen = ()

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def go_on_with_other_state(folder):
    """Adafactor's state has other shapes than its parameters, and each rank has its own `extra`."""

    def start(trial):
        model = shard(trial=trial)
        model.counting = Counting()
        matrices = [model.hidden.weight]
        return model, torch.optim.Adafactor(model.parameters(), 0.1), torch.optim.Muon(matrices)

    rank, losses = torch.distributed.get_rank(), []
    (model, *optimizers), (fresh, *others) = start(2), start(1)
    model.counting.seen = (1, 2)
    for optimizer, other in zip(optimizers, others, strict=True):
        take_steps(model, optimizer, BATCHES[:2])
        model.save(folder, optimizer, {"rank": rank})
        assert fresh.load(folder, other) == {"rank": rank} and fresh.counting.seen == (1, 2)
        losses.append([take_steps(*x, BATCHES[2:5]) for x in ((model, optimizer), (fresh, other))])
    return losses


def test_any_optimizers_state_and_each_ranks_extra_come_back(ranks, tmp_path):
    for losses in ranks.run(2, go_on_with_other_state, tmp_path):
        assert not isinstance(losses, Exception), losses
        for unbroken, continued in losses:
            np.testing.assert_allclose(continued, unbroken, rtol=1e-4)


def test_frozen_weights_stay_exact_under_bfloat16(tmp_path):
    model, batch = build(), {name: torch.from_numpy(x) for name, x in BATCHES[0].items()}
    frozen = model.frozen.weight.mul_(1 / 3).clone()
    options = {"train": True, "dtype": "bfloat16", "predict_only": True, "trials": 1}
    shardtune.parallelize(model, shardtune.search(model, 1, inputs=batch, out=tmp_path, **options))
    model.train_step(**batch)
    model.save(tmp_path / "ck")
    assert torch.equal(model.full_state_dict()["frozen.weight"], frozen)
    np.testing.assert_array_equal(StoredTensors.open(tmp_path / "ck").read("frozen.weight"), frozen)
