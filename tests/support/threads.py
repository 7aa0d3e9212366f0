"""Devices on threads: the real executor and collectives, without Ray."""

import secrets
import socket
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from itertools import permutations

from opgraph.errors import Error
from runtime.collectives.flat import Endpoint
from runtime.execution.device import Device
from runtime.group import NUMPY, DeviceFault
from runtime.transport.link import MailLink, PeerLost
from runtime.transport.shared_memory import Address, Ring, SharedLink
from runtime.transport.tcp import TcpLink
from runtime.transport.tcp_server import LOOPBACK, TcpServer


def mail_links(size, alive, capacity):
    links = [{} for _ in range(size)]
    for rank, peer in permutations(range(size), 2):

        def post(number, array, rank=rank, peer=peer):
            assert array.nbytes <= capacity
            links[peer][rank].deliver(number, array.copy())

        links[rank][peer] = MailLink(peer, post, alive)
        links[rank][peer].capacity = capacity
    return links


def shared_links(size, alive, capacity):
    pairs = permutations(range(size), 2)
    rings = {pair: Ring(Address.fresh(capacity), create=True) for pair in pairs}
    links = [{} for _ in range(size)]
    for (rank, peer), incoming in rings.items():
        outgoing = Ring(rings[peer, rank].address, create=False)
        outgoing.unlink()
        links[rank][peer] = SharedLink(peer, incoming, outgoing, False, alive)
        links[rank][peer]._spins = range(0)  # polling would keep the GIL from the peer
    return links


def tcp_servers(size):
    secret, ranks = secrets.token_bytes(32), set(range(size))
    return [TcpServer(LOOPBACK, rank, ranks - {rank}, secret) for rank in range(size)]


def tcp_links(size, alive, capacity, servers=None):
    """The sockets hold about 20 KiB. With less, TCP's window can stay shut for seconds."""
    servers, links = servers or tcp_servers(size), [{} for _ in range(size)]
    for server in servers:
        server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        server.connect = partial(_with_small_buffer, server.connect)
    for rank, peer in permutations(range(size), 2):
        links[rank][peer] = TcpLink(peer, servers[rank], servers[peer].address, alive, capacity)
    return links


def _with_small_buffer(connect, *arguments):
    connection = connect(*arguments)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    return connection


def close_links(links):
    """`links` has a rank's links by peer."""
    for link in links.values():
        if isinstance(link, TcpLink):
            link._server.close()


class ThreadPool:
    threads, devices_per_core, processor = 1, 1.0, "threads"
    memory, room, backend = 1 << 33, 1 << 33, NUMPY

    def __init__(self, size, address=None, transport="auto", links=shared_links, capacity=1 << 16):
        self.size, self.hosts = size, ["here"] * size
        self.link_bytes = {shared_links: 4, tcp_links: 2}.get(links, 0) * capacity
        self._connect = lambda stop: links(size, lambda: not stop.is_set(), capacity)
        self._workers = ThreadPoolExecutor(size, "device")
        self.restart()

    def restart(self):
        self._stop = threading.Event()
        self.endpoints = [Endpoint(*each) for each in enumerate(self._connect(self._stop))]
        self._devices = [Device(endpoint) for endpoint in self.endpoints]

    def call(self, method, arguments):
        futures = [
            self._workers.submit(getattr(device, method.__name__), *each)
            for device, each in zip(self._devices, arguments, strict=False)
        ]
        if wait(futures, timeout=60, return_when=FIRST_EXCEPTION).not_done:
            self._stop.set()
        errors = [error for future in futures if (error := future.exception())]
        for error in sorted(errors, key=lambda error: isinstance(error, PeerLost)):
            if isinstance(error, Error):
                raise error
            raise DeviceFault(f"{type(error).__name__}: {error}") from error
        return [future.result() for future in futures]

    def abort(self):
        self._stop.set()

    def close(self):
        self._workers.shutdown()
        for endpoint in self.endpoints:
            close_links(endpoint.links)
