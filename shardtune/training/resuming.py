"""Finds the place in a checkpoint's history at which a call of `train` goes on.

A program that is started again gives the batches that it gave before. A batch is passed over only
if its hash is that of the batch on which the checkpoint took that very step.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from opgraph.errors import InputError
from opgraph.evaluation.evaluate import Arrays
from shardtune.storage.checkpoints.contents import History
from shardtune.storage.location import Location
from shardtune.training.controls import RATE

logger = logging.getLogger(__name__)


def digest_of(batch: Arrays) -> str:
    hashes = hashlib.sha256()
    for name in sorted(batch.keys() - {RATE}):
        hashes.update(np.ravel(batch[name]).view(np.uint8).data)
    return hashes.hexdigest()[:16]


def pass_over(
    batches: Iterator[Arrays], history: History, earlier: Sequence[str | None], folder: Location
) -> tuple[int, int, Iterator[Arrays]]:
    """Gives the steps at which this call's batches begin and its passing over ends, and the rest.

    `earlier` are the hashes of the batches that this program's earlier calls have used up.
    """
    known, taken = history.batches, len(history.batches)
    start = place = len(earlier) if known[: len(earlier)] == list(earlier) else 0
    has_unknown = None in known[start:]
    while place < taken and (batch := next(batches, None)) is not None:
        digest = digest_of(batch)
        if place == start and known[place] not in (digest, None):
            # A program may repeat only the last of the calls that made the checkpoint.
            alike = [at for at in history.starts if start < at < taken and known[at] == digest]
            start = place = max(alike, default=start)
        if known[place] in (digest, None):
            known[place], place = digest, place + 1
        elif place == start:
            logger.warning(
                "these are not the batches on which '%s' was trained, so none is passed over. "
                "Training goes on from its step %d with all of them.",
                folder,
                taken,
            )
            return taken, taken, chain([batch], batches)
        else:
            raise InputError(
                f"the first {place - start} batches are those on which '{folder}' was trained, but "
                "the next is not. To continue, give the same batches in the same order, or only "
                "batches that it has not seen."
            )
    if start < place < taken and place not in history.starts:
        raise InputError(
            f"'{folder}' has taken {taken} steps already, but only {place} are asked for. "
            "Steps and batches count from the start of training."
        )
    if place == start:
        return start, place, batches
    following = next(batches, None)
    message = f"'{folder}' has been trained on the first {place - start} batches already"
    if has_unknown:
        logger.warning("%s. Its older format lets only the first of them be checked.", message)
    elif following is None:
        logger.warning("%s, and there are no others, so this call takes no step.", message)
    return start, place, batches if following is None else chain([following], batches)
