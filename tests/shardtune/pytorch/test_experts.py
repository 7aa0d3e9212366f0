"""transformers' mixtures of experts. `tests/slow/test_expert_families.py` has the whole sweep."""

import pytest
import torch

from opgraph.errors import ModelError
from opgraph.training.step import Training
from passes.graph.micro_batch import micro_batched
from passes.variants import prepare
from tests.support.experts import assert_steps_alike, batch, build, search, steps_on_rank
from tests.support.torch_oracle import assert_same_step, imported


def test_experts_that_do_not_divide_train_as_in_one_process(ranks, tmp_path):
    assert_steps_alike(ranks, 2, "GptOss", "dp=2,ep=2,zero=1", tmp_path)


def test_the_balance_loss_is_exact_for_a_whole_batch():
    model = build("Olmoe", layers=2, output_router_logits=True, router_aux_loss_coef=1.0)
    assert_same_step(imported(model, batch(), Training()), model, batch())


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


def test_the_sort_of_an_exported_program_does_not_mix_rows(tmp_path):
    model, data = build("GptOss", use_cache=False), batch()
    torch.export.save(torch.export.export(model, (), data), tmp_path / "model.pt2")
    graph = imported(tmp_path / "model.pt2", data, Training())
    assert_same_step(graph, model, data)
    step = micro_batched(prepare(graph, Training())[-1].graph, 2)
    assert sum(node.op.name == "ExpertGradient" for node in step.nodes) == 2


def with_tie(gap):
    """All tokens give three experts the same score, but for `gap`."""
    model = build("Mixtral")
    router = model.model.layers[0].mlp.gate.weight.data
    router[1], router[2] = router[0] * (1 + gap), router[0] * (1 - gap)
    return model


@pytest.mark.parametrize("gap", [0, 1e-7])
def test_a_tie_in_the_router_is_no_false_alarm(tmp_path, gap):
    assert len(search(with_tie(gap), 1, tmp_path).results) == 1


def test_a_tie_in_the_router_hides_no_fault(tmp_path):
    model = with_tie(0)
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_hook(
        lambda _, x, y: y * (1.01 if torch.compiler.is_exporting() else 1)
    )
    with pytest.raises(ModelError, match="is not the module"):
        search(model, 1, tmp_path)
