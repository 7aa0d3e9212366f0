"""The ranks of `torch.distributed`, and how they agree to go on or to stop.

A rank that raised an error by itself would leave the others waiting in their next collective. So
whatever can fail on one rank alone runs inside `World.together`. Every message between ranks also
names the call that it belongs to, so a call that only some ranks make is an error and not a hang.
"""

from __future__ import annotations

import logging
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from opgraph.errors import Error, RunError
from runtime.torch_backend.groups import new_host_group

T = TypeVar("T")

_FIRST_BYTES = 1024
"""The size of the first round of every message. It never varies, so that ranks which are in
different calls still understand each other."""
_PATIENCE = 20.0
"""Seconds after which a waiting rank looks into why the others have not come."""
_EVERY_RANK = "Every rank must make this call, so take it out of any `if rank == 0`."

logger = logging.getLogger(__name__)


@dataclass
class Report:
    """What each rank tells the others, in the message that says how it fared."""

    own: Any = None
    of_ranks: list[Any] = field(default_factory=list)
    """Filled in once the block has ended."""


class World:
    """All ranks, or this process alone if `torch.distributed` has not been initialised."""

    def __init__(self) -> None:
        self.joined = dist.is_initialized()
        self.rank = dist.get_rank() if self.joined else 0
        self.size = dist.get_world_size() if self.joined else 1
        self._call, self._messages, self._offered = "", 0, 0
        self._offers = weakref.WeakValueDictionary[str, Callable[[], None]]()
        if self.size > 1:
            # These messages go by Gloo, so that they do not wait for a GPU's queue, and in a group
            # of their own, so that they never meet one of the user's collectives.
            self._control: Any = new_host_group()
            self._store = self._control.get_group_store()
            threading.Thread(target=_watch, args=(weakref.ref(self),), daemon=True).start()

    def calling(self, name: str) -> AbstractContextManager[None]:
        """Name the call to which the messages in the block belong, unless an outer block has."""
        return self._in_call(self._call or name)

    @contextmanager
    def _in_call(self, name: str) -> Iterator[None]:
        outer, self._call = self._call, name
        try:
            yield
        finally:
            self._call = outer

    @contextmanager
    def together(self, is_slow: bool = False) -> Iterator[Report]:
        """If the block raises on any rank, it raises on all. It must hold no collective. If it
        `is_slow` on some ranks, the others wait without a word."""
        report, failure = Report(), None
        try:
            yield report
        except Exception as error:
            failure = error
        answers = self.gather((failure and _described(failure), report.own), is_slow)
        if failure is not None:
            raise failure
        for rank, (described, _) in enumerate(answers):
            if described:
                kind, message = described
                raise kind(f"on rank {rank}: {message}")
        report.of_ranks = [own for _, own in answers]

    def meet(self, name: str) -> None:
        """Make sure that all ranks are about to start the collective that `name` describes."""
        with self.calling(name):
            self.gather(None)

    def offer(self, what: str, work: Callable[[], None]) -> str:
        """Name work for all ranks that a single one may `request`, for as long as `work` is alive.
        Every rank must call this."""
        self._offered += 1
        self._offers[name := f"{what} (number {self._offered})"] = work
        return name

    def request(self, name: str) -> None:
        """Do offered work. The other ranks take part as they send their next message."""
        while name in self._offers:
            with self._in_call(name):
                self._serve(self._exchange(None, False)[0])

    def _serve(self, calls: Sequence[str]) -> bool:
        """Do the first work that a rank requests, if any does."""
        name = next((call for call in calls if call in self._offers), None)
        if name:
            with self._in_call(name):
                self._offers.pop(name)()
        return bool(name)

    def _exchange(self, item: Any, is_slow: bool) -> tuple[Sequence[str], Sequence[Any]]:
        """The call that each rank is in, and its item."""
        if self.size == 1:
            return [self._call], [item]
        data = pickle.dumps((self._call, item))
        data = len(data).to_bytes(8) + data
        received = self._all_gather(data[:_FIRST_BYTES], _FIRST_BYTES, is_slow)
        longest = 8 + max(int.from_bytes(each[:8]) for each in received)
        if longest > _FIRST_BYTES:
            received = self._all_gather(data, longest, is_slow)
        calls, items = zip(*(pickle.loads(each[8:]) for each in received), strict=True)
        return calls, items

    def gather(self, item: T, is_slow: bool = False) -> list[T]:
        """Every rank's small Python object."""
        calls, items = self._exchange(item, is_slow)
        while self._serve(calls):
            calls, items = self._exchange(item, is_slow)
        for rank, call in enumerate(calls):
            if call != self._call:
                raise RunError(
                    f"rank {self.rank} is in {self._call} while rank {rank} is in {call}. Every "
                    "rank must make the same calls in the same order, with none of them under "
                    "`if rank == 0`."
                )
        return list(items)

    def _all_gather(self, data: bytes, length: int, is_slow: bool) -> list[bytes]:
        own = torch.frombuffer(bytearray(data.ljust(length, b"\0") * self.size), dtype=torch.uint8)
        rows = bytearray(length * self.size)
        received = torch.frombuffer(rows, dtype=torch.uint8)
        self._messages += 1
        work = dist.all_to_all_single(received, own, group=self._control, async_op=True)
        self._wait(work, is_silent=is_slow)
        return [bytes(rows[start : start + length]) for start in range(0, len(rows), length)]

    def _wait(self, work: Any, is_silent: bool) -> None:
        """A rank that is only slow is waited for. One that has ended, or that waits in one of the
        user's own collectives, will never come."""
        while not work.is_completed():
            with suppress(RuntimeError):  # A failure is raised below.
                work.wait(timedelta(seconds=_PATIENCE))
            if work.is_completed():
                break
            self._refuse_blocked_ranks()
            if not is_silent:
                is_silent = True
                logger.warning(f"rank {self.rank} is waiting in {self._call}. {_EVERY_RANK}")
        try:
            work.wait()
        except RuntimeError as error:
            raise RunError(
                f"another rank ended, or never came, while rank {self.rank} waited in "
                f"{self._call}. {_EVERY_RANK}"
            ) from error

    def _refuse_blocked_ranks(self) -> None:
        for rank in range(self.size):
            if self._store.check([f"blocked/{rank}"]):
                messages, function = self._store.get(f"blocked/{rank}").decode().split(":")
                if function and int(messages) == self._messages - 1:
                    raise RunError(
                        f"rank {self.rank} is in {self._call}, while rank {rank} waits in "
                        f"torch.distributed.{function}. {_EVERY_RANK}"
                    )


def _watch(reference: weakref.ref[World]) -> None:
    """Tell the other ranks when the main thread stays in a collective of `torch.distributed`."""
    before, told = None, ""
    with suppress(RuntimeError):  # The store has been shut down.
        while world := reference():
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            is_waiting = frame and frame.f_globals is vars(dist.distributed_c10d)
            function = frame.f_code.co_name if frame and is_waiting and frame is before else ""
            if function != told:
                world._store.set(f"blocked/{world.rank}", f"{world._messages}:{function}")
            before, told = frame if is_waiting else None, function
            del world, frame
            time.sleep(_PATIENCE / 5)


_WORLDS: weakref.WeakKeyDictionary[Any, World] = weakref.WeakKeyDictionary()


def current_world() -> World:
    """The world of the default process group. The first time, every rank must ask for it."""
    if not dist.is_initialized():
        return World()
    if dist.group.WORLD not in _WORLDS:
        _WORLDS[dist.group.WORLD] = World()
    return _WORLDS[dist.group.WORLD]


def _described(error: Exception) -> tuple[type[Error], str]:
    if isinstance(error, Error):
        return type(error), str(error)
    return RunError, f"{type(error).__name__}: {error}"
