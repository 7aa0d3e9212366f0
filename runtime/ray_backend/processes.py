"""Keeps track of the private Ray's processes, so that none outlives the driver.

Ray ends only the processes that it started directly, and only after a start that succeeded. The
raylet's two agents in particular would spend a minute trying to tell the head that it has died.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

_POLL_SECONDS = 0.05
_REAPING_SECONDS = 2.0


class RayProcesses:
    """The children of this process whose command names Ray's folder, and their descendants."""

    def __init__(self, folder: str, end_if_killed: Callable[[int], None]) -> None:
        """`end_if_killed` gets the id of each agent. The others die with a killed driver."""
        self._folder, self._end_if_killed = f"{folder}/", end_if_killed
        self._children: set[psutil.Process] = set()
        self._agents: set[psutil.Process] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note processes as they appear, since some soon replace their command with a title."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_POLL_SECONDS):
                self._look()
            self._look()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def kill(self) -> None:
        doomed = self._children | self._agents
        for child in self._children:
            with suppress(psutil.Error):  # it has ended
                child.suspend()  # so that it starts no more processes
                doomed.update(child.children(recursive=True))
        for process in doomed:
            # A device's cleaner is no descendant, so it survives to remove the device's files.
            with suppress(psutil.Error):
                process.kill()

    def reap(self) -> None:
        psutil.wait_procs([each for each in self._children if each.is_running()], _REAPING_SECONDS)

    def _look(self) -> None:
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if any(self._folder in word for word in child.cmdline()):
                    self._children.add(child)
                if child in self._children and child.name() == "raylet":
                    self._note_agents(child)

    def _note_agents(self, raylet: psutil.Process) -> None:
        for child in set(raylet.children()) - self._agents:
            start = " ".join(child.cmdline()[:3])
            if "/agent.py" in start or "/agent/main.py" in start or "Agent" in start:
                self._agents.add(child)
                self._end_if_killed(child.pid)
