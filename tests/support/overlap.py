"""Plans whose collectives can overlap with their kernels."""

from dataclasses import replace

from opgraph.build.builder import Builder
from opgraph.evaluation.inputs import make_up
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import StepVariants
from strategy.cost.hardware import Hardware
from strategy.cost.model import CostModel
from strategy.plan import Rewrites
from strategy.space.baselines import data_parallel, sharded_state
from strategy.space.space import FactoredGraph, Request, Space

WIDTH, LAYERS = 128, 8
WEIGHT_BYTES = 4 * WIDTH * WIDTH


def chain(rows, width=WIDTH, layers=LAYERS):
    b = Builder()
    x = b.input("x", (rows, width))
    for number in range(layers):
        x = (x @ b.weight(f"w{number}", (width, width))).apply("Tanh")
    return b.finish({"y": x})


def split_batch(sharded=False, model=None, **choices):
    """Data parallelism on two devices or, with `sharded` weights, FSDP."""
    rewrites = Rewrites(("shard-optimizer",) * sharded, **choices)
    step = StepVariants(model or chain(512), Training("mse", optimizer="momentum"))
    graph, cost = FactoredGraph.of(step.graph(rewrites.variant)), CostModel(Hardware(1, 2))
    space = Space(graph, (2,), cost, micro_batches=rewrites.micro_batches)
    allowed = data_parallel(space) | (sharded_state(space, weights=True) if sharded else {})
    return space.complete(Request(allowed, rewrites))


def with_passes(plan, *passes, **choices):
    rewrites = replace(plan.rewrites, passes=plan.rewrites.passes + passes, **choices)
    return replace(plan, rewrites=rewrites)


def job_of(plan, *passes, **choices):
    return compile_plan(with_passes(plan, *passes, **choices)).job


def every_shard(group, job, plan):
    """The bytes of each rank's outputs, gradients and weights after two steps."""
    group.load(job, plan.graph.weights)
    outputs, gradients = group.run(make_up(plan.graph), plan.graph.sizes, 2, with_gradients=True)[
        -1
    ]
    found = outputs, gradients, group.state(list(plan.graph.updates))
    return [{name: [x.tobytes() for _, x in s] for name, s in each.items()} for each in found]
