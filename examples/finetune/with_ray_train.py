"""The fine-tune of `finetune.py` under Ray Train, on a Ray cluster that is already running.

    python finetune.py search --devices 2 --run runs/two
    python with_ray_train.py --address auto --devices 2 --run runs/two

Ray Train starts the ranks and their process group, and starts them again if one dies. They then
continue from the checkpoint. The run, the checkpoint and `--out` must be where all hosts see them.
Do not call Ray's `prepare_model`: `parallelize` takes its place.
"""

import argparse
from pathlib import Path

import finetune
import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def on_each_rank(config: dict) -> None:
    def report(figures: dict) -> None:
        ray.train.report(figures)
        if ray.train.get_context().get_world_rank() == 0:
            print(figures)

    finetune.train(argparse.Namespace(**config), report)


def main() -> None:
    arguments = finetune.parser()
    arguments.add_argument("--address", required=True, help="of the Ray cluster")
    arguments.add_argument("--gpu", action="store_true")
    options = arguments.parse_args()
    config = {k: v.absolute() if isinstance(v, Path) else v for k, v in vars(options).items()}
    ray.cloudpickle.register_pickle_by_value(finetune)  # the other hosts lack this folder
    ray.init(options.address)
    storage = config["checkpoint"].with_name("ray-train")
    TorchTrainer(
        on_each_rank,
        train_loop_config=config,
        scaling_config=ScalingConfig(num_workers=options.devices, use_gpu=options.gpu),
        run_config=RunConfig(storage_path=str(storage), failure_config=FailureConfig(2)),
    ).fit()


if __name__ == "__main__":
    main()
