"""Tiny mixtures of experts from transformers, and their steps on ranks and in plain PyTorch."""

import torch
import torch.distributed as dist
import transformers

import shardtune

_COMMON = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
FAMILIES = {
    "Mixtral": {"num_local_experts": 5},
    "Qwen3Moe": {"num_experts": 6, "moe_intermediate_size": 6, "head_dim": 8},
    "Olmoe": {"num_experts": 4, "num_experts_per_tok": 3},
    "GptOss": {"num_local_experts": 5, "head_dim": 8, "sliding_window": 3},
    "DeepseekV3": {
        **_LATENT,
        "v_head_dim": 8,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 8,
        "first_k_dense_replace": 0,
    },
}


def build(family, layers=1, **settings):
    torch.manual_seed(0)
    settings = {**_COMMON, **FAMILIES.get(family, {}), "num_hidden_layers": layers, **settings}
    model = getattr(transformers, f"{family}ForCausalLM")(
        getattr(transformers, f"{family}Config")(**settings)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or not parameter.any():
            parameter.data.normal_(std=0.3)
    return model.train()


def batch(rows=12, length=6, same_token=False):
    """If all tokens are the same, they all choose the same experts."""
    ids = torch.randint(32, (rows, length), generator=torch.Generator().manual_seed(rows))
    mask = (torch.arange(length) < length - torch.arange(rows)[:, None] % 3).long()
    tokens = torch.full_like(ids, 3) if same_token else ids
    return {"input_ids": tokens, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def search(model, devices, out, **options):
    options = {"train": True, "trials": 1, "predict_only": True, "inputs": batch()} | options
    return shardtune.search(model, devices, out=out, **options)


def plain_step(model, data):
    model.zero_grad()
    loss = model(**data).loss
    loss.backward()
    return loss.detach(), {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def steps_on_rank(family, settings, run, batches, options=None):
    """The loss and the whole gradients of each batch, of which this rank takes its share."""
    model = shardtune.parallelize(build(family, **settings), run, trial=0, **(options or {}))
    found = []
    for data in batches:
        own = {n: x.tensor_split(dist.get_world_size())[dist.get_rank()] for n, x in data.items()}
        loss, gradients = plain_step(model, own)
        found.append((loss, {name: x.full_tensor() for name, x in gradients.items()}))
    return found


def assert_steps_alike(ranks, size, family, recipe, out, **settings):
    """On a usual batch, on one whose tokens all choose alike, and on one of a single row."""
    batches = [batch(), batch(same_token=True), batch(rows=1)]
    model = build(family, **settings)
    run = search(model, size, out, recipes=[recipe])
    model.set_experts_implementation("eager")
    want = [plain_step(model, data) for data in batches]
    for found in ranks.run(size, steps_on_rank, family, settings, str(out), batches):
        assert not isinstance(found, Exception), found
        torch.testing.assert_close(found, want, rtol=1e-4, atol=2e-5)
    return run


def with_tie(gap):
    """All tokens give three experts the same score, but for `gap`."""
    model = build("Mixtral")
    router = model.model.layers[0].mlp.gate.weight.data
    router[1], router[2] = router[0] * (1 + gap), router[0] * (1 - gap)
    return model
