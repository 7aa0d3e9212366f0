"""What is TCP's own: who is admitted, bad frames, back-pressure and lost peers."""

import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest

from runtime.transport import tcp_server
from runtime.transport.link import PeerLost
from runtime.transport.tcp import TcpLink
from runtime.transport.tcp_server import LOOPBACK, TcpServer
from tests.support.threads import tcp_links, tcp_servers

MESSAGE = np.arange(1 << 14, dtype="float32")


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield [stack.enter_context(closing(server)) for server in tcp_servers(3)]


@pytest.fixture
def links(servers):
    return tcp_links(3, lambda: True, MESSAGE.nbytes, servers)


def assert_works(links, sender, receiver):
    links[sender][receiver].send(MESSAGE)
    np.testing.assert_array_equal(links[receiver][sender].receive(MESSAGE), MESSAGE)


def is_dropped(connection):
    """Without having been told anything."""
    connection.settimeout(10)
    with suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def hello(server, sender, receiver):
    return struct.pack("!I", sender) + server._proof("connect", sender, receiver)


def test_only_pairs_that_talk_connect(servers, links):
    assert_works(links, 2, 0)
    made = [(p, r) for r, each in enumerate(servers) for p, c in each.incoming.items() if c.done()]
    assert made == [(2, 0)]


@pytest.mark.parametrize(
    "greeting",
    [
        lambda server: b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n",
        lambda server: struct.pack("!I", 1) + bytes(32),
        lambda server: hello(server, 1, 2),
        lambda server: hello(server, 7, 0),
        lambda server: hello(server, 1, 0)[:-1],
    ],
    ids=["another-protocol", "wrong-proof", "for-another-device", "unknown-rank", "cut-short"],
)
def test_a_connection_without_the_secret_is_dropped(servers, links, greeting):
    with socket.create_connection(servers[0].address) as stranger:
        stranger.sendall(greeting(servers[1]))
        with suppress(OSError):  # if it was dropped already
            stranger.shutdown(socket.SHUT_WR)
        assert is_dropped(stranger)
    assert_works(links, 1, 0)


def test_a_proof_serves_once(servers, links):
    assert_works(links, 1, 0)
    with socket.create_connection(servers[0].address) as stranger:
        stranger.sendall(hello(servers[1], 1, 0))
        assert is_dropped(stranger)
    assert_works(links, 1, 0)


def test_a_silent_connection_is_dropped_in_time(servers, monkeypatch):
    monkeypatch.setattr(tcp_server, "HANDSHAKE_SECONDS", 0.05)
    with socket.create_connection(servers[0].address) as stranger:
        assert is_dropped(stranger)


def test_silent_connections_keep_no_peer_out(servers, links):
    with ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(servers[0].address)) for _ in range(80)
        ]
        assert_works(links, 1, 0)
        assert is_dropped(idle[0])


def test_a_device_of_another_group_is_refused(servers, links):
    other = TcpServer(LOOPBACK, 1, [0], b"another secret")
    with closing(other), pytest.raises(PeerLost, match=r"to device 0 .* handshake failed"):
        TcpLink(0, other, servers[0].address).send(MESSAGE)
    assert_works(links, 1, 0)


def test_nothing_is_sent_to_a_listener_without_the_secret(servers):
    with socket.create_server((LOOPBACK, 0)) as listener, ThreadPoolExecutor(1) as thread:
        sending = thread.submit(TcpLink(1, servers[0], listener.getsockname()).send, MESSAGE)
        with listener.accept()[0] as connection:
            connection.sendall(connection.recv(36)[4:])  # an echo of the sender's own proof
            with pytest.raises(PeerLost, match="handshake failed"):
                sending.result()
            servers[0].close()
            assert is_dropped(connection)


@pytest.mark.parametrize("length", [0, 12, 20, 2**64 - 1])
def test_a_frame_of_the_wrong_length_ends_its_connection_alone(servers, links, length):
    connection = servers[1].connect(0, servers[0].address)
    connection.sendall(struct.pack("!Q", length) + b"\xff" * min(length, 64))
    memory = np.zeros(12, "int32")
    with pytest.raises(PeerLost, match=f"frame of {length} bytes where one of 16 was due"):
        links[0][1].receive_into(memory[4:8])
    assert not memory[:4].any() and not memory[8:].any()
    assert is_dropped(connection)
    assert_works(links, 2, 0)


def test_a_frame_may_come_in_parts_with_pauses(servers, links):
    connection, frame = servers[1].connect(0, servers[0].address), struct.pack("!Q", 6) + b"abcdef"
    with ThreadPoolExecutor(1) as thread:
        message = thread.submit(links[0][1].receive, np.empty(6, "uint8"))
        for part, pause in ((frame[:3], 0.3), (frame[3:10], 0.3), (frame[10:], 0)):
            connection.sendall(part)
            time.sleep(pause)
        assert message.result().tobytes() == b"abcdef"


def test_a_sender_waits_for_a_slow_receiver_without_spinning(links):
    links[0][1].send(MESSAGE)
    with ThreadPoolExecutor(1) as thread:
        second, before = thread.submit(links[0][1].send, -MESSAGE), time.process_time()
        time.sleep(0.3)
        assert not second.done() and time.process_time() - before < 0.1
        for sign in (1, -1):
            np.testing.assert_array_equal(links[1][0].receive(MESSAGE), sign * MESSAGE)


def test_the_death_of_a_peer_ends_a_receive_in_mid_frame(servers, links):
    links[1][0].send(MESSAGE)  # most of it waits for the I/O thread
    servers[1].close()
    with pytest.raises(PeerLost, match="device 1"):
        links[0][1].receive(MESSAGE)


def test_the_death_of_a_peer_ends_a_send_that_waits(servers, links):
    links[0][1].send(MESSAGE)
    servers[1].close()
    with pytest.raises(PeerLost, match="connection with device 1 broke"):
        links[0][1].send(MESSAGE)
    with pytest.raises(PeerLost, match=r"cannot connect to device 1 .* --transport ray"):
        links[2][1].send(MESSAGE)
