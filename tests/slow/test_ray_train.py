"""Under Ray Train, 2 workers give the losses and the final weights of one process."""

import os
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import shardtune
from runtime.ray_backend.private import start_private_ray
from tests.support import frameworks, torch_models

ROOT = Path(__file__).parents[2]


def test_two_workers_with_accumulation_give_what_one_process_gives(tmp_path, monkeypatch):
    def train(config):
        import ray.train.torch

        model, losses = torch_models.build("llama"), []
        rows = frameworks.ROWS // frameworks.ranks()
        loader = DataLoader(frameworks.rows_of(16), rows, collate_fn=frameworks.collate)
        if config["on_ray"]:
            loader = ray.train.torch.prepare_data_loader(loader)
            shardtune.parallelize(model, inputs=next(iter(loader)), recipe="dp=2,zero=3")
        optimizer = frameworks.optimizer_of(model)
        for number, batch in enumerate(loader):
            losses.append(model(**batch).loss)
            (losses[-1] / 2).backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
        result = torch.stack(losses).detach(), frameworks.weights_of(model)
        torch.save(result, f"{config['file']}{os.environ.get('RANK', '')}")

    train({"on_ray": False, "file": tmp_path / "plain"})
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with start_private_ray(2, gpus=False):
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        TorchTrainer(
            train,
            train_loop_config={"on_ray": True, "file": tmp_path / "rank"},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=str(tmp_path / "ray")),
        ).fit()
    results = [torch.load(tmp_path / f"rank{rank}") for rank in range(2)]
    frameworks.assert_alike(results, torch.load(tmp_path / "plain"))
