"""What tests on GPUs share. With a CPU build of PyTorch, the GPUs are simulated."""

import warnings
from contextlib import contextmanager

import torch

from tests.support.simulated_gpu import RECORD


def is_simulated():
    return not torch.version.cuda


@contextmanager
def never_waiting():
    """The block fails if the host waits for the GPU."""
    RECORD.waits.clear()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not RECORD.waits, RECORD.waits


def assert_no_faults():
    faults = dict(RECORD.faults)
    RECORD.faults.clear()
    assert not faults, faults
