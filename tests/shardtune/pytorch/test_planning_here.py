"""`parallelize` with no run plans in the training processes, and leaves an ordinary run."""

import contextlib
import io
import random
import sys
from unittest import mock

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardtune
from shardtune.pytorch.planning import here, racing
from shardtune.storage.runs.reader import RunFolder
from tests.support import torch_models


def build():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 4))


def plan_twice(cache):
    """The module has no loss of its own. The second call must neither measure nor search."""
    x = torch.arange(8 * 16.0).view(8, 16).sin().chunk(2)[dist.get_rank()]
    said, model, generators = io.StringIO(), build(), (torch.get_rng_state(), random.getstate())
    with mock.patch.dict("os.environ", XDG_CACHE_HOME=str(cache)), contextlib.redirect_stderr(said):
        with mock.patch.object(racing, "_WITHIN", 1e9):
            shardtune.parallelize(model, inputs=x)
        with mock.patch.object(here, "calibrate", None), mock.patch.object(here, "search", None):
            shardtune.parallelize(build(), inputs=x)
    assert torch.equal(generators[0], torch.get_rng_state()) and generators[1] == random.getstate()
    torch.testing.assert_close(model.full_state_dict(), dict(build().state_dict()), rtol=0, atol=0)
    model(x).square().mean().backward()
    return (
        said.getvalue(),
        model[0].weight.grad.full_tensor(),
        "ray" in sys.modules and sys.modules["ray"].is_initialized(),
    )


def test_it_plans_once_and_leaves_the_module_as_it_was(ranks, tmp_path):
    (said, gradient, uses_ray), (silent, *_) = ranks.run(2, plan_twice, tmp_path)
    plain = build()
    plain(torch.arange(8 * 16.0).view(8, 16).sin()).square().mean().backward()
    torch.testing.assert_close(gradient, plain[0].weight.grad)
    first, second = (line for line in said.splitlines() if ": still " not in line)
    assert first == second and first.startswith("shardtune: ") and not silent and not uses_ray
    run = shardtune.load(first.rpartition(" in ")[2].removesuffix("."))
    raced = run.results.dropna(subset="step_ms")
    assert len(raced) > 1 and run.best.trial in set(raced["trial"])
    assert (run.path / "report.html").exists()


def plan_for_an_outside_loss(out, fits_in_one_piece):
    """Activations are nearly all of the memory, and only micro-batches can make them fewer."""
    model = nn.Sequential(nn.Linear(4, 1024), nn.Tanh(), nn.Linear(1024, 1))
    limit = "1GiB" if fits_in_one_piece else "600KiB"
    shardtune.parallelize(model, inputs=torch.ones(256, 4), out=out, memory_limit=limit)
    return RunFolder(out)


def test_a_loss_outside_the_module_gets_micro_batches_only_if_nothing_else_fits(tmp_path):
    """They, like stages, would run the forward pass twice."""
    roomy = plan_for_an_outside_loss(tmp_path / "roomy", True)
    assert (roomy.identity["stages"], roomy.identity["micro_batches"]) == (1, 1)
    tight = plan_for_an_outside_loss(tmp_path / "tight", False)
    assert tight.plan(tight.trial(None)).rewrites.micro_batches > 1


@pytest.mark.parametrize(("nodes", "count"), [(10, 3), (2000, 2), (4000, 0)])
def test_a_race_has_as_many_plans_as_can_be_made_ready_and_timed_soon(nodes, count):
    board = pd.DataFrame({"trial": range(3), "predicted_ms": 1000.0, "predicted_peak_bytes": 1})
    with mock.patch.object(racing, "ranked", lambda results: results):
        assert racing.contenders(board, nodes, room=1) == list(range(count))


def test_a_model_on_the_meta_device_is_planned_for_before_its_weights_are_read(tmp_path):
    """Llama's rotary frequencies are a small buffer, which is in no file."""
    plain, tokens = torch_models.build("llama"), torch.arange(3, 15).view(2, 6)
    plain.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = type(plain)(plain.config)
    batch = {"input_ids": tokens, "labels": tokens}
    shardtune.parallelize(model, inputs=batch, weights=tmp_path, recipe="dp=1")
    torch.testing.assert_close(model(**batch).loss, plain(**batch).loss)


def test_a_bfloat16_module_computes_in_bfloat16(tmp_path):
    shardtune.parallelize(build().bfloat16(), inputs=torch.eye(4, 16).bfloat16(), out=tmp_path)
    assert RunFolder(tmp_path).identity["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "needs `inputs`"),
        ({"run": "runs/x", "dtype": "bfloat16"}, "`dtype` is for making a plan"),
        ({"inputs": torch.ones(4, 16), "dtype": "half"}, "cannot be 'half'"),
        ({"inputs": torch.ones(4, 16), "recipe": "dp=2"}, "take 2 devices, but there are 1"),
        ({"inputs": torch.ones(4, 16), "memory_limit": "1KiB"}, "memory limit"),
    ],
)
def test_bad_options_are_refused_and_change_nothing(options, words):
    model = build()
    with pytest.raises(shardtune.Error, match=words):
        shardtune.parallelize(model, **options)
    assert all(type(x) is nn.Parameter for x in model.parameters()) and not hasattr(model, "save")
