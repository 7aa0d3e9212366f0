"""Compiles and loads `device.cpp`."""

import ctypes
import hashlib
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch

_SOURCE = Path(__file__).with_name("device.cpp")


def build():
    """The compiled library, which is kept beside Python's compiled files."""
    if torch.version.cuda or not shutil.which("c++"):
        pytest.skip("simulated GPUs need a CPU build of PyTorch and a C++ compiler")
    digest = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    path = _SOURCE.parent / "__pycache__" / f"device-{digest}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        root, partial = Path(torch.__file__).parent, path.with_suffix(f".{os.getpid()}")
        flags = "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"
        subprocess.run(["c++", *flags, _SOURCE, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
        partial.replace(path)
    return path


@cache
def native():
    library = ctypes.PyDLL(build())
    library.relabel.argtypes = ctypes.c_void_p, ctypes.c_int
    return library


def relabel(tensor, index):
    """Say that the tensor is on that GPU or, with -1, on the CPU."""
    native().relabel(tensor._cdata, index)
    return tensor
