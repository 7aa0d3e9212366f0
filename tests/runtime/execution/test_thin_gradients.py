import pytest

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.ir.sources import InMemory
from opgraph.training.step import Training
from runtime.execution import executor, thin_gradients
from tests.support.plans import assert_matches_whole, plan_losses, variant_plan


def model():
    """One weight is stored transposed, and one is used twice."""
    b = Builder()
    x = (b.input("x", (3, 41)) @ b.weight("up", (41, 67))).apply("Tanh")
    x = x.apply("MatMul", b.weight("down", (45, 67)), transpose_b=True).apply("Tanh")
    twice = b.weight("twice", (45, 45))
    return b.finish({"y": (x @ twice).apply("Tanh") @ twice})


@pytest.fixture
def banded(monkeypatch):
    """The products that were bound in bands, which are small here."""
    found = set()

    def noting(*arguments):
        for bands in thin_gradients.thin_gradients(*arguments):
            found.add(bands.product.name)
            yield bands

    monkeypatch.setattr(thin_gradients, "_BAND_BYTES", 0)
    monkeypatch.setattr(thin_gradients, "_LEAST_ROWS", 4)
    monkeypatch.setattr(executor, "thin_gradients", noting)
    return found


@pytest.mark.parametrize(
    ("optimizer", "mesh", "choices"),
    [
        ("sgd", (1,), {}),
        ("momentum", (2,), {}),
        ("nesterov", (1,), {"stages": 2}),
        ("adamw", (1,), {}),
    ],
)
def test_bands_train_as_whole_gradients_do(optimizer, mesh, choices, banded):
    plan = variant_plan(model(), Training("mse", optimizer=optimizer, lr=0.1), mesh, **choices)
    graph, batch = plan.graph, make_up(plan.graph)
    assert_matches_whole(plan, batch)
    assert len(banded) >= 2
    for loss in plan_losses(plan, batch, 3):
        results = evaluate(graph, batch)
        assert loss == pytest.approx(float(results.outputs["loss"]), rel=1e-5)
        graph = graph.with_sources({n: InMemory(x.view) for n, x in results.updates.items()})


@pytest.mark.parametrize("seed", range(6))
def test_any_plan_is_right(seed, banded):
    plan = variant_plan(model(), Training("mse", optimizer="momentum"), (2,), seed)
    assert_matches_whole(plan, make_up(plan.graph))
