"""Five families of mixtures of experts, on 2, 3 and 4 ranks, against plain PyTorch."""

import pytest
import torch

from tests.support.experts import (
    FAMILIES,
    assert_steps_alike,
    batch,
    build,
    search,
    steps_on_rank,
    with_tie,
)

pytestmark = pytest.mark.slow

RECIPES = [
    (2, "dp=2"),
    (2, "dp=2,ep=2"),
    (2, "tp=2"),
    (3, "dp=3,zero=3"),
    (3, "dp=3,ep=3,zero=1,micro_batch=2"),
    (4, "dp=4,zero=1"),
    (4, "dp=4,ep=4,recompute=layers"),
    (4, "dp=4,ep=2,zero=3"),
    (4, "dp=2,ep=2,tp=2,sp=on"),
    (4, "dp=2,ep=2,cp=2,zero=2,micro_batch=3"),
    (4, "dp=2,ep=2,pp=2,micro_batch=2"),
]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("size", "recipe"), RECIPES)
def test_a_family_trains_as_in_one_process(ranks, tmp_path, family, size, recipe):
    assert_steps_alike(ranks, size, family, recipe, tmp_path, layers=2 if "pp" in recipe else 1)


def test_with_micro_batches_the_balance_loss_is_that_of_each_row(ranks, tmp_path):
    settings = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    model, data = build("Mixtral", **settings), batch()
    search(model, 2, tmp_path, recipes=["dp=2,ep=2,micro_batch=2"])
    whole, tokens = model(**data), data["attention_mask"].sum(1)
    rows = [model(**{n: x[None, row] for n, x in data.items()}).aux_loss for row in range(12)]
    loss = whole.loss - whole.aux_loss + torch.stack(rows) @ (tokens / tokens.sum())
    loss.backward()
    want = [(loss.detach(), {name: p.grad for name, p in model.named_parameters()})]
    assert abs(loss - whole.loss) > 0.01
    for found in ranks.run(2, steps_on_rank, "Mixtral", settings, str(tmp_path), [data]):
        torch.testing.assert_close(found, want, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("gap", [0, 1e-7])
def test_a_tie_in_the_router_is_no_false_alarm(tmp_path, gap):
    assert len(search(with_tie(gap), 1, tmp_path).results) == 1
