"""A parallelized module gives one process's results under PyTorch's ordinary habits."""

import pytest

from tests.support.habits import assert_keeps_the_contract


@pytest.mark.sample(0, "2-tensor", "3-fsdp")
@pytest.mark.parametrize("kind", ["data", "fsdp", "tensor", "context", "pipeline", "random"])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_habit_gives_what_one_process_gives(ranks, kind, size):
    assert_keeps_the_contract(ranks, kind, size)
