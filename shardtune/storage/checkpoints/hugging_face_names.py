"""Finds a Hugging Face model's tensors in its files, which may call them by other names."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def names_in_files(module: Any, stored: Iterable[str]) -> dict[str, str]:
    """For the module's name of a tensor, the one among `stored` that has its values.

    Files keep old names, and may have or lack the base model's prefix. A tensor that transformers
    rearranges while it loads it, such as a stack of experts, is left out.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    mapping = get_model_conversion_mapping(module)
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    known = module.base_model_prefix, module.state_dict()
    found = {name: rename_source_key(name, renamings, converters, *known) for name in stored}
    return {new: name for name, (new, converter) in found.items() if converter is None}
