"""Real architectures through `parallelize`. tests/slow/test_torch_agreement.py runs every case."""

import pytest
import torch

from tests.support import torch_models, torch_training
from tests.support.torch_training import assert_trains_alike, random_plan, search


@pytest.mark.sample(0, "resnet")
@pytest.mark.parametrize(
    ("name", "mesh", "options"),
    [
        ("resnet", (2,), {}),
        ("qwen3", (3,), {"with_passes": ["fuse-attention", "expand"]}),
        ("gpt2", (2, 2), {"micro_batches": 2, "recompute": "cheap"}),
    ],
)
def test_a_random_plan_trains_like_one_plain_process(ranks, tmp_path, name, mesh, options):
    size = torch.Size(mesh).numel()
    search(name, size, tmp_path, trials=2, **options)
    assert_trains_alike(ranks, size, name, tmp_path, random_plan(tmp_path, mesh, seed=size))


def from_folder(name, run, folder):
    """A loss, the outputs for a batch of another shape, and the state dict on rank 1 alone."""
    real = torch_models.build(name)
    with torch.device("meta"):
        model = type(real)(real.config)
    sharded = torch_training.parallelize(model, run, weights=folder)
    batch = torch_models.batch(name)
    other = torch_models.batch(name, rows=1, length=4)
    del other["labels"]
    loss = sharded.train_step(**batch)
    with torch.no_grad():
        return loss, sharded(**other).logits, sharded.full_state_dict(rank=1)


@pytest.mark.sample(0, "llama")
@pytest.mark.parametrize("name", ["llama", "vit"])
def test_a_model_on_the_meta_device_takes_a_hugging_face_folder(ranks, tmp_path, name):
    """ViT's files have other names than its module, and Llama has a buffer that no file holds."""
    model, run, folder = torch_models.build(name), tmp_path / "run", tmp_path / "weights"
    model.save_pretrained(folder, max_shard_size="10KB")
    search(name, 2, run, trials=2)
    other = torch_models.batch(name, rows=1, length=4)
    del other["labels"]
    results = ranks.run(2, from_folder, name, run, folder)
    for loss, logits, _ in results:
        torch.testing.assert_close(loss, model(**torch_models.batch(name)).loss)
        torch.testing.assert_close(logits, model(**other).logits)
    assert results[0][2] == {}
    torch.testing.assert_close(results[1][2], dict(model.state_dict()), rtol=0, atol=0)
