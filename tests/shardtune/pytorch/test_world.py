"""A call that only some ranks make is an error, but a rank that is only slow is waited for."""

import time

import torch.distributed as dist

from shardtune import RunError
from shardtune.pytorch import world as worlds


def impatient_world():
    patience, worlds._PATIENCE = worlds._PATIENCE, 0.25
    return worlds.World(), patience


def alone_while_the_other_waits():
    world, patience = impatient_world()
    try:
        if world.rank == 0:
            world.meet("save")
    finally:
        worlds._PATIENCE = patience
        dist.barrier()
        if world.rank == 1:  # Rank 0's message is still under way.
            world.meet("save")


def test_a_rank_that_waits_in_a_barrier_will_never_come(ranks):
    error, _ = ranks.run(2, alone_while_the_other_waits)
    assert isinstance(error, RunError)
    assert "rank 0 is in save, while rank 1 waits in torch.distributed.barrier" in str(error)


def with_a_slow_rank():
    world, patience = impatient_world()
    time.sleep(world.rank)
    try:
        return world.gather("x" * 2000 * world.rank)
    finally:
        worlds._PATIENCE = patience


def test_a_slow_rank_is_waited_for(ranks):
    assert ranks.run(2, with_a_slow_rank) == [["", "x" * 2000]] * 2
