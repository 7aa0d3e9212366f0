"""Keeps as many of a model's sizes dynamic as the model allows."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from typing import TypeVar

from opgraph.errors import InputError, ModelError, OptionError
from opgraph.ir.dims import Sizes

logger = logging.getLogger(__name__)

Captured = TypeVar("Captured")

_REFUSALS = InputError, ModelError, OptionError


def prefer_dynamic(
    capture: Callable[[Sizes, Sizes], Captured], sizes: Sizes, wanted: Collection[str]
) -> Captured:
    """What `capture(static, dynamic)` gives with as many of the `wanted` sizes dynamic as it takes.

    `sizes` has the sample's value of every size. A size stays static if `capture` refuses it, as
    for a model that loops over its positions, or if it is 0. An error that does not go away with
    all sizes static is raised. For example:

        prefer_dynamic(partial(import_module, module, arguments), sizes, ["batch", "sequence"])
    """

    def attempt(names: Collection[str]) -> Captured:
        static = {name: size for name, size in sizes.items() if name not in names}
        return capture(static, {name: sizes[name] for name in sorted(names)})

    candidates = [name for name in wanted if sizes[name] > 0]
    try:
        return attempt(candidates)
    except _REFUSALS as error:
        if not candidates:
            raise
        refusal = str(error)
    captured = attempt(())
    dynamic: list[str] = []
    for name in candidates:
        if [*dynamic, name] == candidates:  # That was the first attempt.
            logger.info("the size '%s' stays static: %s", name, refusal)
            continue
        try:
            captured = attempt([*dynamic, name])
            dynamic.append(name)
        except _REFUSALS as error:
            logger.info("the size '%s' stays static: %s", name, error)
    return captured
