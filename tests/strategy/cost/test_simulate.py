from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from opgraph.build.rewrite import with_sizes
from opgraph.frontends.builtin import mlp
from opgraph.ir.graph import Section
from opgraph.ir.job import Job
from opgraph.training.step import Training
from passes.compile import compile_plan
from strategy.cost.simulate import Deadlock, simulate
from strategy.space.cutting import balanced_cuts
from tests.support.plans import variant_plan


def pipeline(stages, schedule, micro_batches):
    model = with_sizes(mlp(64, 16, 16, 8), {"batch": 64})
    choices = {"stages": stages, "schedule": schedule, "micro_batches": micro_batches}
    return compile_plan(variant_plan(model, Training("mse"), (1,), **choices)).job


def equal_stages(job, chunks):
    """Times at which a stage's forward pass takes 1 s, its backward pass 2 s, and nothing else."""
    seconds, seen = [], set()
    for node in job.program.graph.nodes:
        is_first = node.op.name == "MatMul" and node.origin.when not in seen
        seen |= {node.origin.when} if is_first else set()
        each = {Section.FORWARD: 1, Section.BACKWARD: 2}.get(node.origin.section, 0)
        seconds.append(is_first * each * job.micro_batches / chunks)
    return seconds


@pytest.mark.parametrize(("schedule", "chunks"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2)])
@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 4), (4, 8)])
def test_equal_stages_have_the_textbook_bubble(schedule, chunks, stages, micro_batches):
    job = pipeline(stages, schedule, micro_batches)
    simulation = simulate(job, equal_stages(job, chunks))
    bubble = 3 * (stages - 1) / chunks
    assert simulation.step == pytest.approx(3 * micro_batches + bubble)
    assert simulation.idle == pytest.approx(bubble)


def test_a_schedule_that_waits_for_ever_is_found():
    first, last = pipeline(2, "1f1b", 2).stages
    job = Job((replace(first, actions=first.actions[::-1]), last))
    with pytest.raises(Deadlock):
        simulate(job, [0] * len(job.program.graph.nodes))


@pytest.mark.parametrize("seed", range(5))
def test_balanced_cuts_make_the_slowest_chunk_nearly_as_fast_as_it_can_be(seed):
    rng, slowdowns = np.random.default_rng(seed), [1.3, 1.0, 1.0]
    seconds, crossing = rng.uniform(0.1, 2, 10), [0, *rng.uniform(0, 0.5, 9), 0]

    def slowest(cuts):
        chunks = zip((0, *cuts), (*cuts, 10), slowdowns, strict=True)
        return max(seconds[a:b].sum() * each + crossing[a] + crossing[b] for a, b, each in chunks)

    best = min(map(slowest, combinations(range(1, 10), 2)))
    assert slowest(balanced_cuts(seconds, crossing[:-1], slowdowns)) <= 1.05 * best
