"""`--lora`: the model is frozen, and each linear layer but the head gets a trained adapter.

An adapter adds `x A B` to the layer's `x W`, where the inner size of A and B is the rank.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from opgraph.build.rewrite import Replacement, Rewriter, rewrite
from opgraph.errors import OptionError
from opgraph.ir.dims import concrete
from opgraph.ir.graph import Graph, Node
from opgraph.structure.layers import layer_paths
from shardtune.models.seeds import fixed_seed


def with_adapters(model: Graph, rank: int) -> Graph:
    """For a built-in model. B starts at zero, so the model starts as it was."""
    paths = layer_paths({node.origin.scope for node in model.nodes})

    def adapt(b: Rewriter, node: Node) -> Replacement:
        is_linear = node.op.name == "MatMul" and node.inputs[1].name in model.weights
        scope = node.origin.scope
        if not is_linear or not paths[scope].layer:
            return None
        x, weight = b.tensors(node.inputs)
        inner, outer = concrete(weight.shape[:: -1 if node.attrs["transpose_b"] else 1], {})
        y = x.apply("MatMul", weight, **node.attrs)
        first = b.weight(f"{scope}.lora_A.weight", (rank, inner), deviation=inner**-0.5)
        second = b.weight(f"{scope}.lora_B.weight", (outer, rank), deviation=0.0)
        narrow = x.apply("MatMul", first, transpose_b=True)
        return y + narrow.apply("MatMul", second, transpose_b=True)

    frozen = {name: replace(weight, trainable=False) for name, weight in model.weights.items()}
    return rewrite(replace(model, weights=frozen), adapt)


def with_peft(module: Any, rank: int) -> Any:
    """For a Hugging Face model, as `get_peft_model` gives it to a training script."""
    try:
        import peft
    except ModuleNotFoundError as error:
        raise OptionError(
            "--lora needs peft, which is not installed. "
            "Install it with: pip install 'shardtune[trainers]'"
        ) from error
    kind = type(module).__name__
    tasks = {
        "ForCausalLM": "CAUSAL_LM",
        "LMHeadModel": "CAUSAL_LM",
        "ForSequenceClassification": "SEQ_CLS",
        "ForTokenClassification": "TOKEN_CLS",
    }
    task = next((task for suffix, task in tasks.items() if kind.endswith(suffix)), None)
    config = peft.LoraConfig(task_type=task, r=rank, target_modules="all-linear")
    with fixed_seed():
        try:
            return peft.get_peft_model(module, config)
        except ValueError as error:
            raise OptionError(f"--lora: peft cannot add adapters to {kind}: {error}") from error
