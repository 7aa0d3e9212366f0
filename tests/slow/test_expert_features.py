"""Experts together with the other features, against plain PyTorch in one process."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

import shardtune
from tests.support.experts import assert_steps_alike, batch, build, plain_step, search, with_tie
from tests.support.habits import whole

pytestmark = pytest.mark.slow


def own_rows(data):
    if not dist.is_initialized():
        return data
    return {n: x.tensor_split(dist.get_world_size())[dist.get_rank()] for n, x in data.items()}


def with_lora():
    """It adapts the stacks of experts too."""
    import peft

    model, stacks = (
        build("Qwen3Moe", moe_intermediate_size=8),
        ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    )
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def in_bfloat16():
    """Every token meets every expert, so that rounding cannot change the routing."""
    return build(
        "GptOss", num_local_experts=3, num_experts_per_tok=3, initializer_range=0.1
    ).bfloat16()


def mixtral():
    return build("Mixtral")


def tied():
    return with_tie(1e-7)


def step_of(make, run=None, **options):
    model = shardtune.parallelize(make(), run, trial=0, **options) if run else make()
    loss, gradients = plain_step(model, own_rows(batch()))
    return {"loss": loss.float()} | {name: whole(x).float() for name, x in gradients.items()}


def compiled_step(make, run):
    """PyTorch traces the graphs as usual, but generates no C++, which would take minutes."""
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        return step_of(make, run, compile=True)


@pytest.mark.parametrize(
    ("make", "step", "options"),
    [
        (with_lora, step_of, {"recipes": ["dp=2,ep=2,zero=3"]}),
        (
            mixtral,
            compiled_step,
            {"recipes": ["dp=2,ep=2"], "with_passes": ["overlap", "fuse-norms"]},
        ),
    ],
    ids=["lora", "compiled"],
)
def test_a_step_is_that_of_one_process(ranks, tmp_path, make, step, options):
    search(make(), 2, tmp_path, **options)
    for found in ranks.run(2, step, make, str(tmp_path)):
        assert not isinstance(found, Exception), found
        torch.testing.assert_close(found, step_of(make), rtol=1e-4, atol=2e-5)


def test_bfloat16_is_as_close_to_float32_as_in_one_process(ranks, tmp_path):
    search(in_bfloat16(), 2, tmp_path, recipes=["dp=2,ep=2,micro_batch=3"], dtype="bfloat16")
    exact, plain = step_of(lambda: in_bfloat16().float()), step_of(in_bfloat16)
    for found in ranks.run(2, step_of, in_bfloat16, str(tmp_path)):
        assert not isinstance(found, Exception), found
        for name, want in exact.items():
            ours, theirs = ((each[name] - want).norm() / want.norm() for each in (found, plain))
            assert ours < max(3 * theirs, 0.02), name


def test_the_ranks_check_takes_a_near_tie_for_no_fault(ranks, tmp_path):
    search(mixtral(), 2, tmp_path, recipes=["dp=2,ep=2"])
    for found in ranks.run(2, step_of, tied, str(tmp_path)):
        assert not isinstance(found, Exception), found


def trained(run, steps, load=None, save=None):
    model = shardtune.parallelize(mixtral(), run, trial=0) if run else mixtral()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    if load:
        model.shardtune.load(load, optimizer)
    for step in steps:
        plain_step(model, own_rows(batch(rows=8 + step)))
        optimizer.step()
    if run:
        model.shardtune.save(f"{save}/checkpoint", optimizer)
        model.save_pretrained(f"{save}/pretrained")
    return None if run else model.state_dict()


def test_a_checkpoint_goes_on_under_another_plan_and_ends_in_transformers(ranks, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    search(mixtral(), 3, first / "run", recipes=["dp=3,ep=3,zero=1"], optimizer="adamw")
    search(mixtral(), 2, second / "run", recipes=["tp=2"], optimizer="adamw")
    assert ranks.run(3, trained, first / "run", [0, 1], None, first) == [None] * 3
    assert ranks.run(2, trained, second / "run", [2], first / "checkpoint", second) == [None] * 2
    for folder, steps in ((first, 2), (second, 3)):
        found = transformers.AutoModelForCausalLM.from_pretrained(folder / "pretrained")
        want = trained(None, range(steps))
        torch.testing.assert_close(found.state_dict(), want, rtol=1e-4, atol=2e-5)


def test_an_exported_program_gets_expert_parallelism(on_threads, tmp_path):
    model, data = build("Mixtral", use_cache=False), batch()
    torch.export.save(torch.export.export(model, (), data), tmp_path / "model.pt2")
    options = {"recipes": ["dp=2,ep=2,micro_batch=3"], "predict_only": False, "lr": 0.1}
    with search(tmp_path / "model.pt2", 2, tmp_path / "run", **options) as run:
        found = list(run.train([{name: x.numpy() for name, x in data.items()}] * 2, 0))
    optimizer, want = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        want.append(plain_step(model, data)[0].item())
        optimizer.step()
    np.testing.assert_allclose(found, want, rtol=1e-4)


def test_a_measured_search_of_the_built_in_model_checks_its_plans(on_threads, tmp_path):
    dims = {"batch": 4, "sequence": 8, "width": 32, "vocab": 64, "experts": 5, "expert_hidden": 16}
    recipes = ["dp=2,ep=2,zero=1,micro_batch=1", "tp=2"]
    run = shardtune.search("moe", 2, dims=dims, train=True, recipes=recipes, trials=4, out=tmp_path)
    assert set(run.results["status"]) == {"ok"}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "Qwen2Moe",
            {"num_experts": 5, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
        ),
        ("GraniteMoe", {"num_local_experts": 5}),
        ("Phimoe", {"num_local_experts": 5, "router_jitter_noise": 0.0}),
        (
            "Glm4Moe",
            {
                "n_routed_experts": 6,
                "moe_intermediate_size": 8,
                "first_k_dense_replace": 0,
                "head_dim": 8,
            },
        ),
    ],
)
def test_other_families_of_the_registry(ranks, tmp_path, family, settings):
    assert_steps_alike(ranks, 2, family, "dp=2,ep=2", tmp_path, **settings)
