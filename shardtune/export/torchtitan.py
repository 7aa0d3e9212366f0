"""A recipe as a config module of torchtitan 0.4, whose settings are Python and not flags.

Only numbers and fixed words go into the code, and never a name from the user's model.
"""

from __future__ import annotations

from itertools import count, islice
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from opgraph.errors import OptionError
from opgraph.serialize import Json
from shardtune.export.launch import Launch, RecipeTrial, Variable, shell_command
from strategy.space.cutting import even_shares

_FLAVORS: dict[tuple[int, tuple[int, ...], tuple[int, ...]], tuple[str, str]] = {
    (32, (128_256, 4096), (14_336, 4096)): ("llama3_8b", "8B"),
    (80, (128_256, 8192), (28_672, 8192)): ("llama3_70b", "70B"),
    (126, (128_256, 16_384), (53_248, 16_384)): ("llama3_70b", "405B"),
}
"""By the layers and the shapes of `_TELLING`: the recipe to start from, and the model's flavor."""
_TELLING = ("model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight")


def torchtitan_launch(trial: RecipeTrial, output: Path) -> Launch:
    trial.check_trains_all()
    if output.suffix != ".py" or not output.stem.isidentifier() or output.stem == "torchtitan":
        raise OptionError(
            f"torchtitan imports its settings, so --output must name a Python module of its own, "
            f"such as my_plan.py, and not '{output.name}'."
        )
    if trial.recipe.pp > 1 and trial.folder.identity["dims"].get("tied"):
        raise trial.refusal("its pipelines cannot tie the head to the embedding")
    embedding, up = map(trial.shape_of, _TELLING)
    base, flavor = _FLAVORS.get((trial.layers, embedding or (), up or ()), ("", ""))
    loader = PackageLoader("shardtune.export", ".")
    environment = Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    text = environment.get_template("torchtitan.py.jinja").render(
        trial=trial,
        base=base,
        flavor=flavor,
        parallelism={name: repr(value) for name, value in _parallelism(trial).items()},
        training={name: repr(value) for name, value in _training(trial).items()},
    )
    words = [*trial.torchrun(), "-m", "torchtitan.train"]
    if flavor:
        words += ["--module", output.stem, "--config", "plan"]
        advice = "The data, the tokenizer and the number of steps are those of torchtitan's recipe."
    else:
        words += ["--module", Variable("MODULE"), "--config", Variable("CONFIG")]
        advice = (
            f"MODULE and CONFIG name your config function. Let it build the model with "
            f"{output.stem}.parallelism(), and return {output.stem}.with_plan(config)."
        )
    command = shell_command({"PYTHONPATH": str(output.absolute().parent)}, words)
    return Launch(text, command, advice)


def _parallelism(trial: RecipeTrial) -> Json:
    recipe, data = trial.recipe, trial.recipe.degrees[0]
    settings: Json = {
        "data_parallel_replicate_degree": 1 if recipe.zero else data,
        "data_parallel_shard_degree": data if recipe.zero else 1,
        "fsdp_reshard_after_forward": "always" if recipe.zero == 3 else "never",
        "fsdp_defer_gradient_reduction": recipe.zero < 2,
        "tensor_parallel_degree": recipe.tp,
        "enable_sequence_parallel": recipe.sp,
        "context_parallel_degree": recipe.cp,
        "expert_parallel_degree": recipe.ep,
        "pipeline_parallel_degree": recipe.pp,
    }
    if recipe.pp > 1:
        names = (f"layers.{number}" for number in count())
        shares = even_shares(trial.layers, recipe.pp * recipe.virtual)
        parts = [list(islice(names, share)) for share in shares]
        parts[0].insert(0, "tok_embeddings")
        parts[-1] += ["norm", "lm_head"]
        settings |= {
            "pipeline_parallel_schedule": "Interleaved1F1B" if recipe.virtual > 1 else "1F1B",
            "num_pp_microbatches": trial.micro_batches,
            "pipeline_parallel_module_fqns_per_model_part": parts,
        }
    return settings


def _training(trial: RecipeTrial) -> Json:
    return {
        "max_context_length": trial.positions,
        "num_tokens_per_microbatch_per_dp_rank": trial.rows * trial.positions,
        "num_tokens_per_train_step": trial.global_rows * trial.positions,
        "mixed_precision_param": "bfloat16" if trial.is_mixed else "float32",
        "mixed_precision_reduce": "bfloat16" if trial.reduces_in_16_bits else "float32",
    }
