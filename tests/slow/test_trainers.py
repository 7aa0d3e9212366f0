"""TRL's and Trainer's other settings, and resuming on another number of ranks."""

import pytest
import torch

from tests.support.frameworks import (
    assert_alike,
    classifier_trainer,
    sft_trainer,
    stock_trainer,
    with_trainer,
)

BALANCED = {"router_aux_loss_coef": 0.5, "rows": 11}
"""A balance loss that is large enough to show, and a last batch with one repeated row."""


@pytest.mark.parametrize(
    ("make", "settings", "options"),
    [
        (stock_trainer, {"label_smoothing_factor": 0.1}, {}),
        (stock_trainer, {}, {"recipe": "pp=2,micro_batch=1"}),
        (sft_trainer, {}, {}),
        (sft_trainer, {}, {"recipe": "pp=2,micro_batch=1"}),
        (sft_trainer, {"pad_to_multiple_of": 16}, {"recipe": "tp=2"}),
        (sft_trainer, {"packing": True, "max_length": 16}, {"recipe": "dp=2,zero=3"}),
        (sft_trainer, {"padding_free": True, "max_length": None, "rows": 11}, {"recipe": "dp=2"}),
        (stock_trainer, {"family": "Olmoe"}, {"recipe": "dp=2,ep=2,zero=1"}),
        (sft_trainer, {"family": "Mixtral", **BALANCED}, {"recipe": "dp=2,ep=2,micro_batch=1"}),
        (classifier_trainer, {}, {"recipe": "dp=2,zero=3"}),
    ],
)
def test_two_ranks_give_what_one_process_gives(ranks, tmp_path, make, settings, options):
    wanted = with_trainer(make, tmp_path / "plain", None, settings)
    assert_alike(ranks.run(2, with_trainer, make, tmp_path / "ranks", options, settings), wanted)


@pytest.mark.parametrize("make", [stock_trainer, sft_trainer])
def test_a_checkpoint_of_two_ranks_resumes_on_four(ranks, tmp_path, make):
    wanted, folder = with_trainer(make, tmp_path / "plain"), tmp_path / "ranks"
    ranks.run(2, with_trainer, make, folder, {"recipe": "dp=2,zero=1"}, None, "kill")
    options = {"recipe": "dp=2,tp=2"}
    assert_alike(ranks.run(4, with_trainer, make, folder, options, None, "resume"), wanted)


def test_trls_default_of_bfloat16_stays_within_its_rounding(ranks, tmp_path):
    settings = {"with_lora": True, "bf16": True}
    logged, _ = with_trainer(sft_trainer, tmp_path / "plain", None, settings)
    for found, _ in ranks.run(2, with_trainer, sft_trainer, tmp_path / "ranks", {}, settings):
        torch.testing.assert_close(found, logged, rtol=0.03, atol=0)
