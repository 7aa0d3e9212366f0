"""Under each framework, 2 ranks give the logged losses and the final weights of one process."""

import inspect
from importlib import import_module

import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardtune
from tests.support import frameworks
from tests.support.frameworks import (
    assert_alike,
    dpo_trainer,
    sft_trainer,
    stock_trainer,
    with_trainer,
)

PIPELINE = {"recipe": "pp=2,micro_batch=2"}


def assert_saved_alike(folder, name):
    found, wanted = (load_file(folder / each / "final" / name) for each in ("ranks", "plain"))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5)


@pytest.mark.sample(0, "stock")
@pytest.mark.parametrize(
    ("make", "settings", "file"),
    [
        (stock_trainer, {}, "model.safetensors"),
        (sft_trainer, {"with_lora": True}, "adapter_model.safetensors"),
    ],
    ids=["stock", "SFT"],
)
def test_a_killed_pipeline_resumes_under_another_plan(ranks, tmp_path, make, settings, file):
    wanted = with_trainer(make, tmp_path / "plain", None, settings)
    folder = tmp_path / "ranks"
    assert ranks.run(2, with_trainer, make, folder, PIPELINE, settings, "kill") == [None, None]
    again = {"recipe": "dp=2,zero=3"}
    assert_alike(ranks.run(2, with_trainer, make, folder, again, settings, "resume"), wanted)
    assert_saved_alike(tmp_path, file)


def test_dpo_with_its_reference_adapter(ranks, tmp_path):
    wanted = with_trainer(dpo_trainer, tmp_path / "plain")
    options = {"recipe": "dp=2,zero=1"}
    assert_alike(ranks.run(2, with_trainer, dpo_trainer, tmp_path / "ranks", options), wanted)


@pytest.mark.parametrize("train", [frameworks.with_accelerate, frameworks.with_lightning])
def test_a_loop_of_accelerate_or_lightning(ranks, tmp_path, train):
    wanted = train(tmp_path / "plain")
    assert_alike(ranks.run(2, train, tmp_path / "ranks", {"recipe": "dp=2,zero=3"}), wanted)


def in_a_stock_trainer(folder):
    with frameworks.as_under_torchrun(folder / "cache"):
        trainer = stock_trainer(folder)
        batch = frameworks.collate(frameworks.rows_of(2))
        shardtune.parallelize(trainer.model, inputs=batch, recipe="dp=2")
        trainer.train()


def test_a_parallelized_model_in_a_stock_trainer_is_refused(ranks, tmp_path):
    for error in ranks.run(2, in_a_stock_trainer, tmp_path):
        assert "then call shardtune.parallelize(trainer)" in str(error)


def test_an_option_that_shards_or_replaces_the_model_is_refused(tmp_path):
    with frameworks.as_under_torchrun(tmp_path):
        trainer = stock_trainer(tmp_path, auto_find_batch_size=True)
        with pytest.raises(
            shardtune.OptionError, match="`auto_find_batch_size` cannot be combined"
        ):
            shardtune.parallelize(trainer)


@pytest.mark.parametrize(
    ("library", "module"),
    [
        ("transformers", "transformers.trainer"),
        ("accelerate", "accelerate.accelerator"),
        ("trl", "trl.trainer.utils"),
    ],
)
def test_the_private_names_that_we_rely_on_exist(library, module):
    source = inspect.getsource(import_module(module))
    for name in import_module(f"shardtune.pytorch.trainers.{library}").PRIVATE:
        assert hasattr(transformers.Trainer, name) if library == "transformers" else name in source
