"""The bytes and the time of one collective, on the group of ranks where it takes longest."""

from __future__ import annotations

from functools import cache
from math import log2, prod, sqrt
from typing import NamedTuple

import numpy as np

from opgraph.ir.dims import Dim
from strategy.cost.hardware import Hardware, LinkSpeed
from strategy.layouts.layout import Axes, Mesh


class Group(NamedTuple):
    """The ranks that take part in one collective."""

    members: int
    hosts: int

    @property
    def per_host(self) -> float:
        return self.members / self.hosts


@cache
def widest_group(mesh: Mesh, axes: Axes, devices: int, devices_per_host: int) -> Group:
    """Of the groups along these axes, the one that spans the most hosts.

    Ranks go host by host. If there are more `devices` than the mesh has, it repeats for each stage.
    """
    members, stages = prod(mesh[axis] for axis in axes), max(1, devices // prod(mesh))
    hosts = (np.arange(stages * prod(mesh)) // devices_per_host).reshape(stages, *mesh)
    groups = np.moveaxis(hosts, [axis + 1 for axis in axes], range(-len(axes), 0))
    changes = np.diff(np.sort(groups.reshape(-1, members)), axis=1) != 0
    return Group(members, 1 + int(changes.sum(axis=1).max()))


def shares_trips(mesh: Mesh, trip: Axes, hidden: Axes, width: Dim, per_host: int | None) -> bool:
    """Whether the ranks that split the `hidden` features of experts should each send only a share
    of a row's `width` along the axes `trip`. That pays if it spares the network."""
    if not per_host or not isinstance(width, int) or not 1 < prod(mesh[a] for a in hidden) <= width:
        return False
    far, near = (widest_group(mesh, axes, prod(mesh), per_host) for axes in (trip, hidden))
    return near.hosts == 1 < far.hosts


class Traffic(NamedTuple):
    """The bytes that pass over the busiest rank's links, in one direction."""

    within_host: float
    between_hosts: float


def traffic(op: str, group: Group, have: float, want: float, kept: float) -> Traffic:
    """`have` and `want` are the bytes of a rank's operand and result.

    `kept` is the part of its result that a rank of an AllToAllv has already.
    """
    near, hosts = group.per_host, group.hosts
    if op == "Receive":
        return Traffic(want, 0) if hosts == 1 else Traffic(0, want)
    if op == "Broadcast":  # The root sends a copy to each neighbour, and one to each other host.
        return Traffic(want * (near - 1), want * (hosts - 1))
    if op == "AllToAllv":  # Nothing is shared, so each piece crosses its own link once.
        from_neighbours = (near - 1) / (group.members - 1)
        return Traffic((want - kept) * from_neighbours, (want - kept) * (1 - from_neighbours))
    # Reductions and gathers cross hosts once for each host, and its devices share that work.
    whole = {"AllGather": want, "ReduceScatter": have, "AllReduce": 2 * have}[op]
    return Traffic(whole * (1 - 1 / near), whole * (1 - 1 / hosts) / near)


def collective_seconds(
    hardware: Hardware, op: str, group: Group, have: float, want: float, kept: float
) -> float:
    """Latency per peer plus bytes over bandwidth, within and between hosts, and the final copy."""
    if hardware.gpu:
        return _nccl_seconds(hardware, op, group, have, want, kept)
    peers = group.per_host - 1, group.hosts - 1
    if op == "Receive":
        peers = (1, 0) if group.hosts == 1 else (0, 1)
    links = hardware.within_host, hardware.between_hosts
    legs = zip(links, peers, traffic(op, group, have, want, kept), strict=True)
    copying = want / hardware.memory_bandwidth
    return copying + sum(link.latency * count + size / link.bandwidth for link, count, size in legs)


def transfer_seconds(link: LinkSpeed, size: float) -> float:
    """The time that bytes take on a link, without its latency. Smaller messages get less of the
    bandwidth: a fraction 1 / (1 + sqrt(half_rate_bytes / size))."""
    return (size + sqrt(size * link.half_rate_bytes)) / link.bandwidth


def once_per_place(hardware: Hardware, group: Group, size: float, slots: int) -> float:
    """The seconds of an all-to-all that carries `size` bytes as `slots` copies of each token, if
    only one copy goes to each host, which hands one to each device. Experts are equally likely."""

    def moving(link: LinkSpeed, places: int) -> float:
        copies = (places - 1) * (1 - (1 - 1 / places) ** slots)
        return transfer_seconds(link, size * copies / slots)

    near, far = hardware.within_host, hardware.between_hosts
    latency = far.latency if group.hosts > 1 else (group.members - 1) * near.latency
    within = moving(near, group.members) if group.per_host > 1 else 0
    return hardware.kernel_overhead + latency + max(within, moving(far, group.hosts))


def _nccl_seconds(
    hardware: Hardware, op: str, group: Group, have: float, want: float, kept: float
) -> float:
    """NCCL streams a message through both kinds of link at once, so the slower one sets the time.

    Gathers and scatters go round a ring of all members. An AllReduce crosses hosts along a tree.
    """
    near, far = hardware.within_host, hardware.between_hosts
    within, between = traffic(op, group, have, want, kept)
    members, hosts = group
    if op == "AllReduce":
        latency = 2 * ((group.per_host - 1) * near.latency + log2(hosts) * far.latency)
    elif op in ("AllGather", "ReduceScatter", "Broadcast"):
        latency = (members - hosts) * near.latency + (hosts - 1) * far.latency
        passed_on = want if op == "Broadcast" else max(have, want) * (1 - 1 / members)
        within = passed_on if members > hosts else 0
        between = passed_on / group.per_host if hosts > 1 else 0
    else:
        latency = far.latency if hosts > 1 else (members - 1) * near.latency
    moving = max(transfer_seconds(near, within), transfer_seconds(far, between))
    return hardware.kernel_overhead + latency + moving
