"""Images that are split by rows, against the same graphs run whole."""

import random
from dataclasses import replace

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.ir.box import coordinates
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import prepare
from strategy.layouts.halo import halo_of
from strategy.space.space import Request
from tests.support.layouts import collectives
from tests.support.plans import assert_matches_whole, best_plan, make_space


def by_rows(space):
    """The plan in which every operator that can do so splits its rows among all devices."""
    devices, allowed = np.prod(space.mesh), {}
    for variable, (node, choices) in enumerate(zip(space.graph.nodes, space.choices, strict=True)):
        halos = [halo_of(node, each) for each in choices]
        if any(halos):
            counts = [np.prod([space.mesh[a] for a in h.axes]) if h else 1 for h in halos]
            allowed[variable] = [n for n, count in enumerate(counts) if count == max(counts)]
            assert 1 < max(counts) <= devices
    assert allowed
    return space.complete(Request(allowed))


def random_network(seed, rows):
    """A convolution between two other layers, so that all its gradients are needed."""
    rng, b = random.Random(seed), Builder()

    def window(kernel, most):
        pads = (rng.randint(0, most), 0, rng.randint(0, most), 0)
        return {"strides": (rng.randint(1, 3), 1), "pads": pads}

    x = b.input("x", (1, 2, rows, 3)).apply("Conv", b.weight("first", (2, 2, 1, 1)))
    kernel = rng.randint(1, 4)
    w = b.weight("w", (4, 1, kernel, 1))
    x = x.apply("Conv", w, group=2, dilations=(rng.randint(1, 2), 1), **window(kernel, 4))
    kernel, last = rng.randint(1, 3), ("MaxPool", "SumPool", "Resample")[seed % 3]
    if last == "Resample":
        mode, antialias = rng.choice(["nearest", "linear", "cubic"]), rng.random() < 0.5
        coordinates = rng.choice(["align_corners", "asymmetric", "half_pixel"])
        how = {"mode": mode, "antialias": antialias, "coordinates": coordinates}
        y = x.apply(last, axis=2, count=rng.randint(2, 40), **how)
    else:
        y = x.apply(last, kernel=(kernel, 2), **window(kernel, kernel - 1))
    return b.finish({"y": y})


def batch(step, **sizes):
    rng = np.random.default_rng(0)
    return {v.name: rng.normal(size=v.at(sizes).shape).astype("float32") for v in step.inputs}


@pytest.mark.parametrize("seed", range(12))
def test_training_split_by_rows_equals_whole(seed):
    step = prepare(random_network(seed, rows=19 + seed), Training("mse"))[-1].graph
    mesh = [(2,), (3,), (2, 2), (5,)][seed % 4]
    assert_matches_whole(by_rows(make_space(step, mesh)), batch(step))


def test_dynamic_rows_may_be_fewer_than_the_devices():

    b = Builder()
    x = b.input("x", (1, 2, "rows", 3)).apply(
        "Conv", b.weight("v", (2, 2, 3, 1)), pads=(1, 0, 1, 0)
    )
    x = x.apply("Conv", b.weight("w", (2, 2, 3, 1)), pads=(1, 0, 1, 0), strides=(2, 1))
    y = x.apply("MaxPool", kernel=(3, 1), pads=(1, 0, 1, 0))
    model = replace(b.finish({"y": y}), sizes={"rows": 16})
    step = prepare(model, Training("mse"))[-1].graph
    plan = by_rows(make_space(step, (3,)))
    for rows in 1, 2, 9:
        assert_matches_whole(plan, batch(step, rows=rows))


def test_a_large_image_is_split_by_rows_and_only_its_borders_move():
    b = Builder()
    x = b.input("x", (1, 16, 512, 512))
    for name in "vw":
        x = x.apply("Conv", b.weight(name, (16, 16, 3, 3)), pads=(1,) * 4).apply("Relu")
    y = x.apply("MaxPool", kernel=(2, 2), strides=(2, 2))
    program = compile_plan(best_plan(make_space(b.finish({"y": y}), (2,)))).program
    assert [node.op.name for node in collectives(program)] == ["AllToAllv"] * 2
    for node in collectives(program):
        have, want = (node.attrs[side].at(coordinates((2,), 1)) for side in ("have", "want"))
        assert (have.rows(2), want.rows(2)) == ((256, 256), (255, 257))
