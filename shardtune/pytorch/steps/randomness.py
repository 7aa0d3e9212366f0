"""Makes a graph's random numbers, such as dropout's masks, follow `torch.manual_seed`."""

from __future__ import annotations

import torch

from shardtune.pytorch.world import World

_REMEMBERED = 1024


class StepCounter:
    """The number from which all random numbers of a step follow, under any plan.

    It grows by one with each step, so a checkpoint that holds it continues with the masks of an
    unbroken run. Each step also draws once from rank 0's generator. That draw becomes the counter
    if the generator has just been seeded, and a draw that was seen before gets its old counter.
    """

    def __init__(self) -> None:
        self.value = torch.zeros((), dtype=torch.int32, device="cpu")
        """For the next step."""
        self._seed: int | None = None
        self._is_loaded = False
        self._counters: dict[int, int] = {}

    def note_loaded(self) -> None:
        """`value` now comes from a checkpoint, and holds unless the user seeds anew."""
        self._seed, self._is_loaded, self._counters = torch.initial_seed(), True, {}

    def next(self, world: World) -> int:
        seed, draw = torch.initial_seed(), _draw(None)
        is_first_draw = draw == _draw(torch.Generator().manual_seed(seed))
        is_seeded = seed != self._seed or (is_first_draw and not self._is_loaded)
        counter = draw if is_seeded else self._counters.get(draw, int(self.value))
        counter = world.gather(counter)[0]
        self._seed, self._is_loaded, self._counters[draw] = seed, False, counter
        if len(self._counters) > _REMEMBERED:
            del self._counters[next(iter(self._counters))]
        self.value.fill_((counter + 1) % 2**31)
        return counter


def _draw(generator: torch.Generator | None) -> int:
    return int(torch.randint(2**31, (), generator=generator, device="cpu"))
