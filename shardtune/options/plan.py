"""The options of `plan`. It also takes those of a search that are listed in `SHARED`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Annotated, Any

from pydantic import PlainValidator

from shardtune.options.listing import option, options_of
from shardtune.options.search import PlanOptions, TrainingOptions
from shardtune.options.values import LISTED, Location, must_be

_NOT_FOR_PREDICTIONS = ("backend", "accelerator", "transport", "device_profile", "predict_only")
_NOT_FOR_RANKING = ("sampler", "seed")
SHARED = tuple(
    name
    for name in (*options_of(PlanOptions), *options_of(TrainingOptions), "inputs")
    if name not in (*_NOT_FOR_PREDICTIONS, *_NOT_FOR_RANKING)
)
DEFAULTS = {"dtype": "bfloat16", "optimizer": "adamw"}
"""Where they differ from a search's."""
EVERY_CLUSTER = ""
"""The key of a price that names no cluster."""
Locations = Annotated[tuple[Location, ...], LISTED, must_be("a list of presets or files")]
_SCALES = {"": 1.0, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


def _positive(value: Any) -> float | None:
    try:
        number = float(str(value).strip().removeprefix("$"))
    except ValueError:
        return None
    return number if 0 < number < inf else None


def _tokens(value: Any) -> float:
    text = str(value).strip().lower()
    suffix = text[-1:] if text[-1:] in _SCALES else ""
    count = (_positive(text.removesuffix(suffix)) or 0) * _SCALES[suffix]
    if not 1 <= count < 1e24:
        raise ValueError(f"must be a count such as 300B, 1.5T or 2e9, not {value!r}")
    return count


def _prices(value: Any) -> dict[str, float]:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        entries = value if isinstance(value, list | tuple) else [value]
        texts = (text for entry in entries for text in re.split(r",(?=[^,]*=)", str(entry)))
        pairs = [text.rpartition("=")[::2] for text in texts]
    prices = {}
    for name, written in pairs:
        price, key = _positive(written), str(name).strip().lower()
        if price is None:
            raise ValueError(f"must be a number above 0, as in 2.50 or h100=2.50, not {written!r}")
        if key in prices:
            raise ValueError(f"is given twice for {key or 'all clusters'}")
        prices[key] = price
    return prices


@dataclass(frozen=True, kw_only=True)
class Question:
    """What `plan` takes besides the model and the options of a search."""

    clusters: Locations = option(
        (),
        "A cluster to plan for. A preset without a size gives the fewest GPUs that fit, and two "
        "doublings.",
        "FILE.toml|GPU[:HxN]",
        "--cluster",
    )
    tokens: Annotated[Any, PlainValidator(_tokens)] = option(
        None, "How many tokens to train on, such as 1T.", "COUNT"
    )
    price: Annotated[tuple[Any, ...], PlainValidator(_prices)] = option(
        (), "Of one GPU for one hour: 2.50 for all clusters, or h100=2.50.", "[NAME=]PRICE"
    )
    out: Location | None = option(
        None, "The folder for the runs and plan.html. By default, runs/<model>-plan.", "FOLDER"
    )
