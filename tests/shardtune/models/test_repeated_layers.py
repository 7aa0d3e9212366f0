"""A predicted `hf:` model is imported without tracing most layers. Tracing all is the oracle."""

from functools import partial
from unittest.mock import Mock

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from opgraph.structure.repeats import Layers  # noqa: E402
from opgraph.training.step import Training  # noqa: E402
from shardtune.models.graph_differences import structural_difference  # noqa: E402
from shardtune.models.model_kinds import open_model  # noqa: E402
from shardtune.models.repeated_layers import imported_by_kinds  # noqa: E402
from shardtune.models.torch_model import ModuleModel, module_model  # noqa: E402

SIZES = {"batch": 2, "sequence": 8}


def test_unlike_layers_come_out_as_if_all_were_traced(tmp_path, monkeypatch):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 3
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 9}
    transformers.Qwen3Config(
        layer_types=kinds, use_sliding_window=True, sliding_window=4, **sizes
    ).save_pretrained(tmp_path)
    model = open_model(f"hf:{tmp_path}", {}, predict_only=True).called_with(None, Training())[0]
    whole, traced, lengthened = ModuleModel.graph(model, SIZES, {}), [], Layers.lengthened
    monkeypatch.setattr(
        Layers, "lengthened", lambda *a: traced.append(a[0].names) or lengthened(*a)
    )
    monkeypatch.setattr(ModuleModel, "graph", Mock(wraps=partial(ModuleModel.graph, model)))
    quick = model.graph(SIZES, {})
    assert traced == [[f"model.layers.{number}" for number in (0, 1, 2, 8)]]
    assert ModuleModel.graph.call_count == 1
    assert structural_difference(quick, whole) is None
    assert quick.weights == whole.weights and quick.roles == whole.roles
    assert [node.name for node in quick.nodes] == [node.name for node in whole.nodes]


class Layer(torch.nn.Linear):
    def __init__(self, number, habit):
        super().__init__(4, 4)
        self.layer_idx, self.habit = number, habit

    def forward(self, x):
        y = super().forward(x)
        if self.habit == "reads its number" and self.layer_idx == 4:
            return -y
        return torch.nn.functional.dropout(y, 0.5) if self.habit == "draws" else y


class Stack(torch.nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.layers, self.habit = torch.nn.ModuleList(Layer(n, habit) for n in range(8)), habit

    def forward(self, x):
        results = [x]
        for number, layer in enumerate(self.layers):
            is_scaled = self.habit == "scales between" and number == 5
            results.append(layer(2 * results[-1] if is_scaled else results[-1]))
        return (results[-1] + results[4] if self.habit == "skips" else results[-1]).sum()


@pytest.mark.parametrize("habit", ["", "reads its number", "draws", "skips", "scales between"])
def test_only_a_model_that_really_repeats_is_imported_by_kinds(habit):
    model = module_model(Stack(habit), "stack", None, {})
    model = model.called_with({"x": torch.ones(2, 4)}, Training())[0]
    importing = partial(model.graph, {"batch": 2}, {})
    quick = imported_by_kinds(model.module, model.owned, importing)
    if habit:
        assert quick is None
    else:
        assert structural_difference(quick, importing()) is None


def test_a_model_is_opened_though_one_stack_of_experts_exceeds_the_machines_memory(tmp_path):
    sizes = {"hidden_size": 1 << 15, "intermediate_size": 1 << 17, "num_local_experts": 256}
    transformers.MixtralConfig(num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    module = open_model(f"hf:{tmp_path}", {}, predict_only=True).module
    assert sum(each.nbytes for each in module.parameters()) > 10 << 40
    assert not any(each.is_meta for each in module.buffers())
