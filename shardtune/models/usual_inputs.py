"""The inputs that a Hugging Face model is usually called with, for a search without a sample."""

from __future__ import annotations

from typing import Any

import numpy as np

from opgraph.evaluation.inputs import size_names
from opgraph.frontends.torch.arguments import BATCH, SEQUENCE
from opgraph.ir.dims import Dim, Sizes, symbol
from opgraph.ir.graph import Value
from opgraph.training.step import LABELS, Training

_ROWS, _LENGTH, _IMAGE_SIZE = 8, 512, 224
_LABEL_PER_TOKEN = ("LM", "LMHeadModel", "ConditionalGeneration", "TokenClassification")


def usual_inputs(model: Any, training: Training | None) -> tuple[tuple[Value, ...], Sizes] | None:
    """The inputs and their default sizes, or None for a model of another kind than text, images
    or spectrograms."""
    config, batch = model.config, symbol(BATCH)
    tokens = batch, symbol(SEQUENCE)
    inputs: dict[str, tuple[str, tuple[Dim, ...]]]
    if model.main_input_name == "input_ids":
        inputs = dict.fromkeys(("input_ids", "attention_mask"), ("int64", tokens))
    elif model.main_input_name == "pixel_values" and hasattr(config, "num_channels"):
        size = np.broadcast_to(getattr(config, "image_size", _IMAGE_SIZE), 2).tolist()
        inputs = {"pixel_values": ("float32", (batch, config.num_channels, *size))}
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        frames = 2 * config.max_source_positions
        inputs = {"input_features": ("float32", (batch, config.num_mel_bins, frames))}
    else:
        return None
    kind = type(model).__name__
    if training and not training.loss and kind.endswith(_LABEL_PER_TOKEN):
        inputs[LABELS] = "int64", tokens
    elif training and not training.loss and kind.endswith("Classification"):
        inputs[LABELS] = "int64", (batch,)
    elif config.is_encoder_decoder:
        inputs["decoder_input_ids"] = "int64", tokens
    values = tuple(Value(name, np.dtype(dtype), shape) for name, (dtype, shape) in inputs.items())
    limits = (
        getattr(config, f"max_{key}", None) for key in ("position_embeddings", "target_positions")
    )
    sizes = {BATCH: _ROWS, SEQUENCE: min([_LENGTH, *(n for n in limits if n and n > 0)])}
    return values, {name: sizes[name] for name in size_names(values)}
