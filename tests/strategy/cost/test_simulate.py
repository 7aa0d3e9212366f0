from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest

from opgraph.build.rewrite import with_sizes
from opgraph.frontends.builtin import mlp
from opgraph.ir.graph import Section
from opgraph.ir.job import Job
from opgraph.training.step import Training
from passes.compile import compile_plan
from strategy.cost.simulate import Deadlock, simulate
from strategy.space.cutting import Pieces, best_cuts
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


@pytest.mark.parametrize("seed", range(20))
def test_cuts_equal_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    count, chunks = rng.integers(5, 11), rng.integers(2, 5)
    seconds, state, saved = rng.uniform(0, 1, (3, count))
    pieces = Pieces(seconds, state, saved, np.array([0, *rng.uniform(0, 0.5, count - 1), 0]))
    in_flight, limit = range(chunks, 0, -1), rng.choice([np.inf, 3])

    def rating(cuts):
        ends = zip(pairwise([0, *cuts, count]), in_flight, strict=True)
        times = [pieces.costs(held, limit)[span] for span, held in ends]
        return max(times), sum(times)

    best = min(map(rating, combinations(range(1, count), chunks - 1)))
    assert rating(best_cuts(pieces, in_flight, limit)) == pytest.approx(best)
