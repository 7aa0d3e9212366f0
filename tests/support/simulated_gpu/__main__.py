"""Runs the script that is named, on simulated GPUs."""

import runpy
import sys

from tests.support.gpus import assert_no_faults
from tests.support.simulated_gpu import RECORD, install

install(2)
runpy.run_path(sys.argv[1], run_name="__main__")
assert RECORD.kernels["mm"], "the script did not use its GPU"
assert_no_faults()
