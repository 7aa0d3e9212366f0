"""The options of a search. This module imports nothing heavy, so that `--help` can read it.

A default may change, since a run stores the settings that it was made with.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from shardtune.options.listing import option
from shardtune.options.values import (
    BY_NAME,
    Bytes,
    Count,
    FromOne,
    Index,
    Location,
    Names,
    NamesOrNone,
    Positive,
    Switch,
    Text,
    Texts,
    at_most,
    must_be,
)

MOST_SIZE = 2**40
MOST_LORA_RANK = 4096
MEASURED_TRIALS = 20
"""Of a search that runs its plans, if the user does not say."""
MOST_TRIALS = 10_000
"""Without a timeout."""
GRACE_SECONDS = 10.0
"""How long after `--timeout` a search may take to end its devices and write its report."""


Target = Literal["jax", "dtensor", "mindspore", "megatron", "accelerate", "torchtitan"]
Sizes = Annotated[Mapping[str, Annotated[Index, at_most(MOST_SIZE)]], BY_NAME]


def _class_axis(value: Any) -> int:
    return (1, -1)[("1", "-1").index(str(value).strip())]


ClassAxis = Annotated[int, BeforeValidator(_class_axis), must_be("1 or -1")]
Trials = Annotated[
    Count | Literal["auto"],
    BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value),
    must_be("a whole number from 1, or auto"),
]


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The options that are fields of `Settings` too, and so are stored with a run."""

    dims: Sizes = option({}, "Bind a size.", "NAME=SIZE", "--dim")
    dynamic: NamesOrNone | None = option(
        None,
        "Let the plan run at any such size; 'none' fixes all. By default, a PyTorch model's batch "
        "and lengths are dynamic where it allows that.",
        "NAME",
    )
    dtype: Literal["float32", "bfloat16"] = option(
        "float32", "bfloat16 is mixed precision, with float32 master weights."
    )
    lora: Annotated[Count, at_most(MOST_LORA_RANK)] | None = option(
        None, "Train only adapters of this rank, on all linear layers but the head.", "RANK"
    )
    memory_limit: Bytes | None = option(None, "The memory of one device, such as 2GiB.", "SIZE")
    backend: Literal["numpy", "torch"] = option(
        "numpy", "torch runs the graphs that `parallelize` runs."
    )
    accelerator: Literal["cpu", "cuda"] = option(
        "cpu", "cuda gives each device a GPU, and implies --backend torch."
    )
    transport: Literal["auto", "tcp", "ray"] = option(
        "auto",
        "How numpy devices talk. auto is shared memory within a host, and TCP between hosts.",
    )
    device_profile: Literal["cpu", "ascend"] = option(
        "cpu", "Whose dtypes and storage formats the devices have."
    )
    predict_only: Switch = option(False, "Run nothing: start no Ray, and load no weights.")
    micro_batches: Count | None = option(None, "Cut the batch. By default, as memory needs.")
    recompute: Literal["none", "attention", "cheap", "layers"] | None = option(
        None, "What the backward pass computes again. By default, as memory needs."
    )
    stages: Count | None = option(None, "A pipeline's stages. By default the search decides.")
    schedule: Literal["gpipe", "1f1b", "interleaved"] | None = option(
        None, "A pipeline's schedule. By default the search decides."
    )
    imbalance: FromOne | None = option(
        None,
        "Under expert parallelism, the rows of the busiest device over the mean. By default it is "
        "measured on the sample, or 1.2 with --predict-only.",
        "RATIO",
    )
    recipes: Texts = option(
        (), "Try this plan first, as in 'dp=8,tp=4,pp=2,zero=1,micro_batch=2'.", "TEXT", "--recipe"
    )
    pins: Annotated[Mapping[str, Any], BY_NAME] = option(
        {}, "Fix these nodes' strategy, as in 'MatMul*=((2,1),(1,4))'.", "GLOB=STRATEGY", "--pin"
    )
    target: Target | None = option(
        None, "Allow only plans that this framework can express.", flag="--for", keyword="for_"
    )
    with_passes: Names = option(
        (),
        "Always run this optional pass, such as fuse-attention or a plugin's.",
        "NAME",
        "--with-pass",
    )
    without_passes: Names = option((), "Never run this pass.", "NAME", "--without-pass")
    sampler: Literal["tpe", "random", "grid"] = option("tpe", "How trials are proposed.")
    seed: Index = option(0, "Seeds the sampler.")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The options that need `--train`. They become the fields of `Training`."""

    loss: Literal["mse", "cross-entropy", "causal-lm"] | None = option(
        None, "The loss. A model with a scalar output needs none."
    )
    loss_output: Text | None = option(None, "The output that the loss is of.", "NAME")
    class_axis: ClassAxis | None = option(
        None, "The output's axis of classes, if the labels fit both 1 and -1.", "1|-1"
    )
    optimizer: Literal["sgd", "momentum", "nesterov", "adam", "adamw"] = option(
        "sgd", "How the weights are updated."
    )
    lr: Positive = option(0.01, "The learning rate.")
    freeze: Names = option((), "Do not train these weights.", "GLOB")
    unfreeze: Names = option((), "Train these tensors too.", "GLOB")
    keep_outputs: Names = option(
        (), "Keep this output beside the loss, and count its memory.", "NAME", "--keep-output"
    )


@dataclass(frozen=True, kw_only=True)
class SearchOptions(TrainingOptions, PlanOptions):
    """All that `search` takes besides the model."""

    train: Switch = option(False, "Search a whole training step.")
    devices: Count | None = option(None, "How many devices share the model.")
    cluster: Location | None = option(
        None,
        "Price plans with these hardware figures. h100:8x8 is 8 hosts of 8 H100s.",
        "FILE.toml|GPU:HxN",
    )
    inputs: Any = option(None, "Sample data, which also binds the sizes.", "FILE.npz")
    out: Location | None = option(None, "The run folder. By default, runs/<model>-<hash>.", "RUN")
    trials: Trials | None = option(
        None,
        "The run's total of distinct plans. auto stops when no other may win. By default "
        f"{MEASURED_TRIALS}, or auto with --predict-only.",
        "N|auto",
    )
    timeout: Positive | None = option(
        None, f"Stop after this long, and end at most {GRACE_SECONDS:.0f} s later.", "SECONDS"
    )
    parallel: Count = option(1, "How many trials run side by side.")
    address: Text | None = option(None, "Join this Ray cluster instead of starting a private one.")
    progress: Switch = option(False, "Show a progress bar.")
