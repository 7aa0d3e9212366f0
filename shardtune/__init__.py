"""Finds the fastest way to shard a neural network, by running and checking plans on Ray.

What is named in `__all__` is public and will keep working. The other packages are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opgraph.errors import (
    ClusterError,
    DivergedError,
    Error,
    InputError,
    ModelError,
    OptionError,
    RunError,
    StrategyError,
)
from shardtune import shadowing as _shadowing

if TYPE_CHECKING:
    from opgraph.build.builder import Builder
    from shardtune.api import search
    from shardtune.extending import add_converter, add_operator, add_pass
    from shardtune.pytorch.parallelize import parallelize
    from shardtune.run import Run, load, load_results
    from shardtune.sizing.table import plan
    from shardtune.training.training import TrainingStep

# Imported on first use, so that `--help` does not wait for numpy, pandas, Optuna or Ray.
_LAZY = {
    "Builder": "opgraph.build.builder",
    "Run": "shardtune.run",
    "TrainingStep": "shardtune.training.training",
    "add_converter": "shardtune.extending",
    "add_operator": "shardtune.extending",
    "add_pass": "shardtune.extending",
    "load": "shardtune.run",
    "load_results": "shardtune.run",
    "parallelize": "shardtune.pytorch.parallelize",
    "plan": "shardtune.sizing.table",
    "search": "shardtune.api",
}

__all__ = [
    "Builder",
    "ClusterError",
    "DivergedError",
    "Error",
    "InputError",
    "ModelError",
    "OptionError",
    "Run",
    "RunError",
    "StrategyError",
    "TrainingStep",
    "add_converter",
    "add_operator",
    "add_pass",
    "load",
    "load_results",
    "parallelize",
    "plan",
    "search",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'shardtune' has no attribute '{name}'")
    _shadowing.check_not_shadowed()
    # Importing `rich` draws a random number.
    with import_module("shardtune.common.generators").keeping_generators():
        return getattr(import_module(_LAZY[name]), name)
