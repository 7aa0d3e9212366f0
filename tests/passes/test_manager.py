from dataclasses import replace

import pytest

from opgraph.build.builder import Builder
from opgraph.ir.verify import InvalidGraph
from passes.graph.clean_up import clean_up
from passes.manager import Pass, run_passes


@pytest.fixture
def graph():
    b = Builder()
    return b.finish({"y": (b.input("x", (3,)) * 1).apply("Exp").apply("Tanh")})


def test_each_pass_gets_the_last_result_and_reports_whether_it_changed_it(graph):
    first, second = run_passes(graph, [Pass(name, clean_up) for name in ("first", "second")])
    assert [(s.name, s.changed) for s in (first, second)] == [("first", True), ("second", False)]
    assert second.graph is first.graph
    assert (len(graph.nodes), len(first.graph.nodes)) == (4, 2)


def with_wrong_type(nodes):
    (y,) = nodes[-1].outputs
    return (*nodes[:-1], replace(nodes[-1], outputs=(replace(y, shape=(4,)),)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda nodes: nodes[::-1], "node 'Tanh' uses %Exp:0"),
        (lambda nodes: nodes[:-1], "a result uses %Tanh:0"),
        (lambda nodes: nodes + nodes[-1:], "two nodes are named 'Tanh'"),
        (lambda nodes: (*nodes, replace(nodes[-1], name="again")), "%Tanh:0 is defined twice"),
        (with_wrong_type, r"the type rule gives float32\[3\]\n.* = Tanh\(%Exp:0\)"),
    ],
)
def test_pass_that_breaks_the_graph_is_named(graph, damage, message):
    with pytest.raises(InvalidGraph, match=f"pass 'bad' left an invalid graph: {message}"):
        run_passes(graph, [Pass("bad", lambda g: replace(g, nodes=damage(g.nodes)))])
