"""Ranks on this machine, started once and then given one function after another."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from opgraph.errors import Error
from tests.support import gpus, simulated_gpu

_PATIENCE = 240
"""Seconds."""
_PRELOADED = [
    "torch._dynamo",
    "shardtune.pytorch.build",
    "tests.support.torch_training",
    "transformers.modeling_utils",
    "transformers.models.llama.modeling_llama",
]


def _serve(rank, connection, on_gpus):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "LOCAL_RANK": str(rank)}
    if on_gpus and gpus.is_simulated():
        simulated_gpu.install()
    backend = "nccl" if on_gpus else "gloo"
    torch.set_num_threads(1)
    gc.set_threshold(20_000)
    gc.freeze()  # A collection would copy every page that was inherited.
    joined = None
    while message := connection.recv_bytes():
        store, size, function, arguments = pickle.loads(message)
        try:
            if store != joined:
                if dist.is_initialized():
                    dist.destroy_process_group()
                timeout = timedelta(seconds=_PATIENCE)
                dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
                joined = store
            answer = "returned", function(*arguments)
            gpus.assert_no_faults()
        except Error as error:
            answer = "refused", error
        except BaseException:
            answer = "crashed", f"rank {rank}: {traceback.format_exc()}"
        connection.send_bytes(pickle.dumps(answer))


class Ranks:
    """Processes that are forked from one that has done the slow imports for all of them."""

    def __init__(self, on_gpus=False):
        self._on_gpus = on_gpus
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOADED)
        self._folder = tempfile.TemporaryDirectory(prefix="shardtune-ranks-")
        self._workers, self._size, self._worlds = [], 0, 0

    def run(self, size, function, *arguments):
        """What `function` returns on each rank of a world of `size`, or the Error it raises."""
        if self._on_gpus and torch.version.cuda and size > torch.cuda.device_count():
            pytest.skip(f"this test needs {size} GPUs")
        while len(self._workers) < size:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(
                target=_serve, args=(len(self._workers), theirs, self._on_gpus)
            )
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        self._worlds += size != self._size
        self._size = size
        store = Path(self._folder.name) / f"store{self._worlds}"
        connections = [connection for _, connection in self._workers[:size]]
        for connection in connections:
            connection.send_bytes(pickle.dumps((store, size, function, arguments)))
        answers = {}
        try:
            while waiting := [each for each in connections if each not in answers]:
                ready = wait(waiting, _PATIENCE)
                assert ready, f"ranks {[connections.index(each) for each in waiting]} hang"
                for connection in ready:
                    kind, answers[connection] = pickle.loads(connection.recv_bytes())
                    assert kind != "crashed", answers[connection]
        except BaseException:
            self._stop()  # the other ranks may be waiting for the one that failed
            raise
        return [answers[connection] for connection in connections]

    def _stop(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers, self._size = [], 0

    def close(self):
        self._stop()
        self._folder.cleanup()
