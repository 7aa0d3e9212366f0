"""A parallelized module gives one process's results under PyTorch's ordinary habits.

Each kind of plan runs here on one number of ranks, and in tests/slow on all three.
"""

import pytest

from tests.support.habits import assert_keeps_the_contract


@pytest.mark.sample(0, "tensor", "fsdp", "pipeline")
@pytest.mark.parametrize(
    ("kind", "size"),
    [("data", 2), ("tensor", 2), ("context", 2), ("random", 2), ("fsdp", 3), ("pipeline", 4)],
)
def test_every_habit_gives_what_one_process_gives(ranks, kind, size):
    assert_keeps_the_contract(ranks, kind, size)
