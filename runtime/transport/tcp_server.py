"""Makes and admits a device's TCP connections, and runs its one I/O thread.

A connection carries data one way, from the device that made it. It begins with a handshake in
which each end proves that it knows the group's secret, without sending it:

    sender:    its rank (4 bytes), HMAC(secret, "connect SENDER RECEIVER")
    receiver:  HMAC(secret, "accept SENDER RECEIVER")

A secret serves one start of one group, and each sender is admitted once, so a proof that was
overheard cannot be used again. What follows the handshake is neither signed nor encrypted.
"""

from __future__ import annotations

import asyncio
import hmac
import socket
import struct
import threading
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress

HostAndPort = tuple[str, int]

LOOPBACK = "127.0.0.1"
HANDSHAKE_SECONDS = 30.0
_HELLO = struct.Struct("!I32s")
_MOST_STRANGERS = 64
"""Unfinished handshakes that are kept besides one for each peer. Past that, the oldest goes."""


class TcpServer:
    """Listens on `host` alone, at a port that the system chooses, for the ranks in `peers`."""

    def __init__(self, host: str, rank: int, peers: Collection[int], secret: bytes) -> None:
        self._rank, self._secret = rank, secret
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        self.address: HostAndPort = host, self._listener.getsockname()[1]
        self.incoming: dict[int, Future[socket.socket]] = {peer: Future() for peer in peers}
        """The connection from each peer, once that peer has been admitted."""
        self._sockets = [self._listener]
        self._loop, self._closing = asyncio.SelectorEventLoop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="tcp", daemon=True)
        self._thread.start()

    def connect(self, peer: int, address: HostAndPort) -> socket.socket:
        """A non-blocking connection to a peer that has proved the secret. Raises `OSError`."""
        connection = socket.create_connection(address, HANDSHAKE_SECONDS)
        self._sockets.append(connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(_HELLO.pack(self._rank, self._proof("connect", self._rank, peer)))
        expected = self._proof("accept", self._rank, peer)
        with connection.makefile("rb") as reply:
            if not hmac.compare_digest(reply.read(len(expected)), expected):
                raise ConnectionError("the handshake failed")
        connection.setblocking(False)
        return connection

    def write_later(self, connection: socket.socket, data: memoryview) -> Future[None]:
        """The I/O thread writes `data`, which must not change until then, as the peer reads."""
        return asyncio.run_coroutine_threadsafe(
            self._loop.sock_sendall(connection, data), self._loop
        )

    def close(self) -> None:
        """To the peers, this is the same as the death of this process."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()
        for each in self._sockets:
            each.close()

    def _proof(self, purpose: str, sender: int, receiver: int) -> bytes:
        return hmac.digest(self._secret, f"{purpose} {sender} {receiver}".encode(), "sha256")

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # cancels what is left
            accepting = self._loop.create_task(self._accept())
            runner.run(self._closing.wait())
            accepting.cancel()

    async def _accept(self) -> None:
        handshakes: list[asyncio.Task[None]] = []
        while True:
            try:
                connection, _ = await self._loop.sock_accept(self._listener)
            except OSError:  # it was reset, or there is no file descriptor for now
                await asyncio.sleep(0.1)
                continue
            handshakes = [each for each in handshakes if not each.done()]
            if len(handshakes) >= _MOST_STRANGERS + len(self.incoming):
                handshakes.pop(0).cancel()
            handshakes.append(self._loop.create_task(self._admit(connection)))
            await asyncio.sleep(0)  # so that a flood of connections cannot hold up the writes

    async def _admit(self, connection: socket.socket) -> None:
        """Hand the connection to its link, or close it."""
        with connection, suppress(OSError):  # of which TimeoutError is one
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                peer, proof = _HELLO.unpack(await self._read(connection, _HELLO.size))
            is_awaited = peer in self.incoming and not self.incoming[peer].done()
            if is_awaited and hmac.compare_digest(proof, self._proof("connect", peer, self._rank)):
                connection.sendall(self._proof("accept", peer, self._rank))
                self._sockets.append(kept := connection.dup())
                self.incoming[peer].set_result(kept)

    async def _read(self, connection: socket.socket, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self._loop.sock_recv(connection, size - len(data))):
                raise ConnectionError
            data += more
        return data
