"""The contract of a `Link`, over every transport."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opgraph.ir.dtypes import BFLOAT16
from runtime.collectives.flat import Endpoint, barrier
from runtime.transport.link import PeerLost
from tests.support.threads import close_links, mail_links, shared_links, tcp_links

CAPACITY = 1 << 16
"""Many times what the sockets of `tcp_links` hold."""


@pytest.fixture(params=[shared_links, mail_links, tcp_links])
def connect(request, dead):
    made = []

    def connect(size):
        made.extend(request.param(size, lambda: not dead.is_set(), CAPACITY))
        return made

    yield connect
    dead.set()
    for links in made:
        close_links(links)


@pytest.fixture
def dead():
    """Once it is set, every link takes its peer for dead."""
    return threading.Event()


@pytest.fixture
def ends(connect):
    first, second = connect(2)
    return first[1], second[0]


def numbers(seed, count=CAPACITY // 4):
    return np.random.default_rng(seed).normal(size=count).astype("float32")


MESSAGES = {
    "scalar": np.array(3.5),
    "bool": numbers(0, 7) > 0,
    "bfloat16": numbers(1).astype(BFLOAT16),
    "full": numbers(2).reshape(-1, 16),
    "strided": numbers(3).reshape(-1, 16)[:, 3:14],
    "transposed": numbers(4).reshape(-1, 16).T,
    "read-only": np.broadcast_to(np.int64(7), (5, 3)),
}


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_arrives_as_it_was_sent(ends, name):
    here, there = ends
    message = MESSAGES[name]
    here.send(message)
    np.testing.assert_array_equal(there.receive(message), message, strict=True)
    there.release()
    strided = np.zeros((*message.shape, 2), message.dtype)[..., 0]
    for out in (np.zeros(message.shape, message.dtype), strided):
        here.send(message)
        there.receive_into(out)
        np.testing.assert_array_equal(out, message)


def test_both_ends_may_send_first_and_then_reuse_their_arrays(ends):
    for seed, end in enumerate(ends):
        end.send(array := numbers(seed))
        array[...] = 0
    for seed, end in enumerate(reversed(ends)):
        np.testing.assert_array_equal(end.receive(array), numbers(seed))


def test_messages_keep_their_order_when_the_sender_runs_ahead(ends):
    here, there = ends
    counts = np.random.default_rng(0).integers(1, CAPACITY // 4, 12)
    messages = [numbers(seed, count) for seed, count in enumerate(counts)]
    with ThreadPoolExecutor(1) as sender:
        sent = [sender.submit(here.send, message) for message in messages]
        for message, done in zip(messages, sent, strict=True):
            there.receive_into(out := np.empty_like(message))
            np.testing.assert_array_equal(out, message)
            done.result()


def test_a_receiver_gives_up_on_a_dead_peer(ends, dead):
    dead.set()
    with pytest.raises(PeerLost, match="device 1 died"):
        ends[0].receive(numbers(0))


def test_a_barrier_holds_every_rank_until_the_last_has_come(connect):
    links, arrived = connect(5), []

    def meet(rank):
        if rank == 3:
            threading.Event().wait(0.05)
        arrived.append(rank)
        for call in barrier(Endpoint(rank, links[rank]), 5):
            call()
        return len(arrived)

    with ThreadPoolExecutor(5) as ranks:
        assert list(ranks.map(meet, range(5))) == [5] * 5
