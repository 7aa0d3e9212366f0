from dataclasses import replace

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.ir.job import Job
from passes.compile import compile_plan
from runtime.group import DeviceGroup
from strategy.cost.collectives import widest_group
from strategy.cost.hardware import Hardware, LinkSpeed
from strategy.cost.model import CostModel
from tests.support.layouts import collectives, layout, moving_program, terms_for
from tests.support.plans import best_plan, make_space
from tests.support.threads import ThreadPool

ONLY_LINKS = Hardware(
    devices_per_host=8,
    memory_bandwidth=1e30,
    within_host=LinkSpeed(0, 1),
    between_hosts=LinkSpeed(0, 1),
)
"""On it, a collective's seconds are its bytes."""


def square(mesh, rows=(), columns=(), pending=()):
    return layout(mesh, [192, 192], rows, columns, pending=pending)


def profiles(source, target, hosts=None):
    terms = terms_for(source)
    program = moving_program(source, target, terms)
    pool = ThreadPool(program.devices)
    for device, endpoint in zip(pool._devices, pool.endpoints, strict=True):
        device._endpoint = endpoint._replace(hosts=hosts or ())
    with DeviceGroup(pool) as group:
        group.load(program, {})
        group.feed({"x": terms}, {})
        return program, group.profile(), [device._bound for device in pool._devices]


@pytest.mark.parametrize(
    ("op", "source", "target"),
    [
        ("AllGather", square((4,), (0,)), square((4,))),
        ("ReduceScatter", square((4,), pending=(0,)), square((4,), (0,))),
        ("AllReduce", square((4,), pending=(0,)), square((4,))),
        ("AllToAllv", square((8,), (0,)), square((8,), (), (0,))),
        ("AllToAllv", square((2, 4), (0,)), square((2, 4), (1,))),
        ("Receive", square((2, 2), (0,), (1,)), square((2, 2), (1,), (0,))),
    ],
)
@pytest.mark.parametrize("hosts", [1, 2])
def test_priced_bytes_are_the_bytes_received(op, source, target, hosts):
    devices = int(np.prod(source.mesh))
    placed = [str(rank * hosts // devices) for rank in range(devices)]
    program, measured, _ = profiles(source, target, placed)
    assert collectives(program)[-1].op.name == op
    cost = CostModel(replace(ONLY_LINKS, hosts=hosts, devices_per_host=devices // hosts))
    received = max(profile.received_bytes for profile in measured)
    pairs = zip(program.graph.nodes, cost.node_costs(Job.of(program)), strict=True)
    assert sum(c.modelled for node, c in pairs if node.op.name == op) == pytest.approx(received)
    assert cost.redistribution(source, target, np.dtype("float32"), {}) == pytest.approx(received)


@pytest.mark.parametrize("size", [2, 3])
def test_a_broadcast_costs_all_that_its_root_sends(size):
    source, target = square((size, size), (0,)), square((size, size), (1,))
    program, measured, _ = profiles(source, target)
    assert [node.op.name for node in collectives(program)] == ["Broadcast"]
    sent_by_a_root = sum(profile.received_bytes for profile in measured) / size
    cost = CostModel(replace(ONLY_LINKS, devices_per_host=9))
    assert cost.redistribution(source, target, np.dtype("float32"), {}) == pytest.approx(
        sent_by_a_root
    )


def test_a_group_that_crosses_hosts_is_priced_so_even_if_the_first_does_not():
    assert widest_group((4, 6), (1,), 24, 8).hosts == 2
    assert widest_group((6, 4), (1,), 24, 8).hosts == 1
    assert widest_group((6,), (0,), 24, 8).hosts == 2  # in the second of four stages
    slow = replace(ONLY_LINKS, hosts=3, within_host=LinkSpeed(0, 1e30))
    moves = square((4, 6), (1,)), square((4, 6))
    assert CostModel(slow).redistribution(*moves, np.dtype("float32"), {}) > 1000


def test_buffers_for_partial_sums_count_in_the_measured_peak():
    source, target = square((4,), pending=(0,)), square((4,))
    flat, two_hosts = (profiles(source, target, hosts)[2][0] for hosts in (None, list("aabb")))
    assert two_hosts.allocated_bytes - flat.allocated_bytes == 192 * 192 * 4 // 2


def only_cost(build):
    b = Builder()
    job = compile_plan(best_plan(make_space(b.finish({"y": build(b)}), (1,)))).job
    (cost,) = CostModel(Hardware(cache_bandwidth=1e10)).node_costs(job)
    return cost


def test_fused_chains_of_different_lengths_have_their_own_prices():
    def chain(b, length):
        x = y = b.input("x", (64, 64))
        for _ in range(length):
            y = y * x
        return y

    short, long = (only_cost(lambda b, n=n: chain(b, n)) for n in (2, 16))
    assert short.key != long.key
    assert long.modelled > 4 * short.modelled


def test_attributes_tell_kernels_of_the_same_shapes_apart():
    def pool(b, width):
        return b.input("x", (1, 1, 64)).apply("MaxPool", kernel=(width,), pads=(width // 2,) * 2)

    assert only_cost(lambda b: pool(b, 3)).key != only_cost(lambda b: pool(b, 31)).key
