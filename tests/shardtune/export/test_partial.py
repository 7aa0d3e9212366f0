"""DTensor cannot redistribute a tensor into Partial, so no export may ask for that."""

import pytest

import shardtune
from shardtune.export.document import plan_document
from strategy.space.space import Request
from tests.support.plans import make_space


def product_plus_bias():
    b = shardtune.Builder()
    return b.finish({"y": b.input("x", (2, 4)) @ b.input("w", (4, 2)) + b.input("bias", (2, 2))})


def test_a_change_into_partial_is_refused():
    space = make_space(product_plus_bias(), (2,))
    pending = {
        variable: [number for number, each in enumerate(choices) if each.outputs[0].pending]
        for variable, choices in enumerate(space.choices)
    }
    plan = space.complete(Request(pending))
    with pytest.raises(shardtune.StrategyError, match=r"'bias' to dtensor.*into Partial"):
        plan_document(plan, "dtensor", 2)
