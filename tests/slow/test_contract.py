"""The contract of a parallelized module, under every kind of plan on 2, 3 and 4 ranks."""

import pytest

from tests.support.habits import assert_keeps_the_contract

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["data", "fsdp", "tensor", "context", "pipeline", "random"])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_habit_gives_what_one_process_gives(ranks, kind, size):
    assert_keeps_the_contract(ranks, kind, size)
