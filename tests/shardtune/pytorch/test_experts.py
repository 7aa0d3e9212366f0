"""transformers' mixtures of experts. `tests/slow/test_expert_families.py` has the whole sweep."""

import pytest
import torch

from opgraph.errors import ModelError
from opgraph.training.step import Training
from passes.graph.micro_batch import micro_batched
from passes.variants import prepare
from tests.support.experts import assert_steps_alike, batch, build, search, with_tie
from tests.support.torch_oracle import assert_same_step, imported


def test_experts_that_do_not_divide_train_as_in_one_process(ranks, tmp_path):
    assert_steps_alike(ranks, 2, "GptOss", "dp=2,ep=2,zero=1", tmp_path)


def test_the_balance_loss_is_exact_for_a_whole_batch():
    model = build("Olmoe", layers=2, output_router_logits=True, router_aux_loss_coef=1.0)
    assert_same_step(imported(model, batch(), Training()), model, batch())


def test_the_sort_of_an_exported_program_does_not_mix_rows(tmp_path):
    model, data = build("GptOss", use_cache=False), batch()
    torch.export.save(torch.export.export(model, (), data), tmp_path / "model.pt2")
    graph = imported(tmp_path / "model.pt2", data, Training())
    assert_same_step(graph, model, data)
    step = micro_batched(prepare(graph, Training())[-1].graph, 2)
    assert sum(node.op.name == "ExpertGradient" for node in step.nodes) == 2


def test_a_tie_in_the_router_hides_no_fault(tmp_path):
    model = with_tie(0)
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_hook(
        lambda _, x, y: y * (1.01 if torch.compiler.is_exporting() else 1)
    )
    with pytest.raises(ModelError, match="is not the module"):
        search(model, 1, tmp_path)
