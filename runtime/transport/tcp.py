"""The transport between hosts: a TCP connection for each direction of each pair that talks.

A message is one frame: its length in 8 bytes, then the array's raw bytes. The receiver knows what
length to expect, and gives up the connection if a frame has another.

A send never waits for the socket. The caller writes what the system takes at once, which is
usually all, and the I/O thread of `tcp_server.py` writes a copy of the rest. The next send waits
for that. So TCP's own window is the back-pressure, and a link never holds more than one message.

The caller also receives, in one system call for a whole frame. It sleeps there without the GIL,
and so leaves the core to the kernels if a collective runs beside them.
"""

from __future__ import annotations

import mmap
import socket
import struct
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import numpy as np

from runtime.transport.link import POLL_SECONDS, Link, PeerLost, wait_for
from runtime.transport.tcp_server import HostAndPort, TcpServer

Result = TypeVar("Result")

CAPACITY = 512 << 10
"""A message this large is still in the core's cache when it is reduced."""
LINK_BYTES = 2 * CAPACITY
"""A link has a buffer for each direction."""

_HEADER = struct.Struct("!Q")
_POLL_TIMEVAL = struct.pack("ll", *divmod(round(POLL_SECONDS * 1e6), 10**6))
_WAIT_ALL = int(socket.MSG_WAITALL)


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class TcpLink(Link):
    """Each direction connects on its first message. One thread may send while another receives."""

    def __init__(
        self,
        peer: int,
        server: TcpServer,
        address: HostAndPort,
        alive: Callable[[], bool] = lambda: True,
        capacity: int = CAPACITY,
    ) -> None:
        """`address` is the peer's. Its death closes its connections, which needs no `alive`."""
        self.capacity, self.buffer_bytes = capacity, 2 * capacity
        self._peer, self._server, self._address, self._alive = peer, server, address, alive
        self._outgoing: socket.socket | None = None
        self._incoming: socket.socket | None = None
        self._unwritten: Future[None] | None = None
        self._header = bytearray(_HEADER.size)
        # Mapped, so that a link that is never used takes no pages.
        self._inbox = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)
        self._outbox = mmap.mmap(-1, _HEADER.size + capacity, mmap.MAP_PRIVATE)

    def send(self, array: np.ndarray) -> None:
        connection = self._outgoing or self._connect()
        try:
            if self._unwritten:
                self._result(self._unwritten)
                self._unwritten = None
            if not array.flags.c_contiguous:
                staged = np.ndarray(array.shape, array.dtype, self._outbox, _HEADER.size)
                staged[...] = array
                array = staged
            header = _HEADER.pack(array.nbytes)
            try:
                written = connection.sendmsg((header, array))  # type: ignore[arg-type]
            except BlockingIOError:
                written = 0
        except OSError as error:
            raise self._lost(error) from error
        if written < _HEADER.size + array.nbytes:
            frame = memoryview(self._outbox)[: _HEADER.size + array.nbytes]
            start = max(written, _HEADER.size)
            frame[: _HEADER.size] = header
            frame[start:] = _bytes_of(array)[start - _HEADER.size :]
            self._unwritten = self._server.write_later(connection, frame[written:])

    def receive(self, like: np.ndarray) -> np.ndarray:
        message = np.ndarray(like.shape, like.dtype, self._inbox)
        self._read(message)
        return message

    def receive_into(self, out: np.ndarray) -> None:
        if out.flags.c_contiguous:
            self._read(out)
        else:
            super().receive_into(out)

    def _read(self, out: np.ndarray) -> None:
        """Fill a contiguous array with the next frame."""
        connection = self._incoming or self._accept()
        header, size = self._header, _HEADER.size + out.nbytes
        count, buffers = 0, [header, out]
        while True:
            count += self._read_some(connection, buffers)
            if count >= _HEADER.size and (length := _HEADER.unpack(header)[0]) != out.nbytes:
                connection.close()
                raise PeerLost(
                    f"device {self._peer} sent a frame of {length} bytes where one of "
                    f"{out.nbytes} was due, so its connection was dropped"
                )
            if count == size:
                return
            buffers = [memoryview(header)[count:], _bytes_of(out)[max(0, count - _HEADER.size) :]]

    def _read_some(self, connection: socket.socket, buffers: list[Any]) -> int:
        """Read until the buffers are full, or until a poll finds them partly filled."""
        count = 0

        def attempt(_: float) -> bool:
            nonlocal count
            try:
                count = connection.recvmsg_into(buffers, 0, _WAIT_ALL)[0]
            except BlockingIOError:  # the socket's timeout
                return False
            except OSError as error:
                raise self._lost(error) from error
            return True

        wait_for(attempt, self._peer, self._alive)
        if not count:
            raise PeerLost(f"device {self._peer} died")
        return count

    def _connect(self) -> socket.socket:
        try:
            self._outgoing = self._server.connect(self._peer, self._address)
        except OSError as error:
            host, port = self._address
            raise PeerLost(
                f"cannot connect to device {self._peer} at {host}, port {port}: "
                f"{error.strerror or error}. Either it died, or a firewall stands between the "
                "hosts; --transport ray needs only Ray's own ports"
            ) from error
        return self._outgoing

    def _accept(self) -> socket.socket:
        self._incoming = connection = self._result(self._server.incoming[self._peer])
        # Python's own timeout would return to the interpreter for every packet.
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _POLL_TIMEVAL)
        return connection

    def _result(self, future: Future[Result]) -> Result:
        if not future.done():
            wait_for(lambda timeout: bool(wait([future], timeout).done), self._peer, self._alive)
        return future.result()

    def _lost(self, error: OSError) -> PeerLost:
        return PeerLost(f"the connection with device {self._peer} broke: {error.strerror or error}")
