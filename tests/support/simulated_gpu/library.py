"""Stands in for `torch.cuda`, and for NCCL with Gloo groups that take only a GPU's tensors."""

import time
import warnings
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shardtune.trials import calibration
from tests.support.simulated_gpu.dispatch import register_kernels
from tests.support.simulated_gpu.native import native
from tests.support.simulated_gpu.record import RECORD

NAME, MEMORY = "Simulated H100", 8 << 30
_LIKE_NCCL = "cuda:gloo"


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return native().get_current() if index is None else index


class _Event:
    def __init__(self, **options):
        self._seconds = None

    def record(self, stream=None):
        self._seconds = time.perf_counter()

    def query(self):
        return not RECORD.is_behind

    def synchronize(self):
        RECORD.wait()

    def elapsed_time(self, end):
        return 1e3 * (end._seconds - self._seconds)


def _properties(device=None):
    figures = {"major": 9, "minor": 0, "multi_processor_count": 132, "total_memory": MEMORY}
    return SimpleNamespace(name=NAME, uuid=f"GPU-{_index(device)}", **figures)


class _OnDevice:
    """A class, because PyTorch asks for instances of `torch.cuda.device`."""

    def __init__(self, device):
        self.idx = _index(device)

    def __enter__(self):
        self._before = native().get_current()
        native().set_current(self.idx)

    def __exit__(self, *_):
        native().set_current(self._before)


def _replace_cuda(gpus):
    generators = tuple(torch.Generator() for _ in range(gpus))
    stream = SimpleNamespace(synchronize=lambda: RECORD.wait())
    functions = {
        "default_generators": generators,
        "_lazy_init": lambda: None,
        "_lazy_call": lambda function, **_: function(),
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: gpus,
        "current_device": lambda: native().get_current(),
        "set_device": lambda device: native().set_current(_index(device)),
        "device": _OnDevice,
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: (9, 0),
        "can_device_access_peer": lambda *_: True,
        "mem_get_info": lambda device=None: (MEMORY, MEMORY),
        "synchronize": lambda device=None: RECORD.wait(),
        "current_stream": lambda device=None: stream,
        "stream": nullcontext,
        "set_sync_debug_mode": lambda mode: None,
        "empty_cache": lambda: None,
        "Event": _Event,
    }
    memory = "memory_reserved memory_allocated max_memory_allocated reset_peak_memory_stats"
    functions |= dict.fromkeys(memory.split(), lambda device=None: 0)
    vars(torch.cuda).update(functions)
    vars(torch.cuda.random).update(
        {n: x for n, x in functions.items() if n in vars(torch.cuda.random)}
    )


def _replace_nccl():
    init, new_group, config = c10d.init_process_group, c10d.new_group, c10d.get_backend_config
    world = SimpleNamespace(is_bound=False)

    def init_process_group(backend=None, *args, device_id=None, **options):
        world.is_bound = device_id is not None
        init(_LIKE_NCCL if backend in (None, "nccl") else backend, *args, **options)

    def counting_splits(ranks=None, timeout=None, backend=None, **options):
        is_member = ranks is None or dist.get_rank() in ranks
        if world.is_bound and not (is_member and backend == "gloo"):
            RECORD.splits += 1
        return new_group(ranks, timeout, backend, **options)

    def get_backend_config(group=None):
        return "cuda:nccl" if config(group) == _LIKE_NCCL else config(group)

    dist.init_process_group, dist.new_group = init_process_group, counting_splits
    dist.get_backend_config = get_backend_config


def install(gpus=4):
    """From now on, this process has GPUs. Call it before any backward pass or process group."""
    native().install(gpus)
    with warnings.catch_warnings(action="ignore"):  # that kernels are being replaced
        register_kernels()
    _replace_cuda(gpus)
    _replace_nccl()
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    # Probes that fill an H100 would take a CPU hours.
    calibration.calibrate_gpus = partial(calibration.calibrate_gpus, width=128)
