"""`shardtune doctor` on CPUs. tests/gpu has it on GPUs."""

import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from runtime.torch_backend.forms import FORMS
from shardtune.pytorch.doctor import examination
from shardtune.trials.calibration import layout_of
from tests.support.cli import invoke


@pytest.mark.slow
def test_the_command_tests_every_kind_of_plan_over_gloo():
    command = [sys.executable, "-m", "shardtune", "doctor", "--accelerator", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    for kind in ("data", "FSDP", "tensor", "context", "pipeline", "bfloat16"):
        assert re.search(rf"^ok +{kind} .* ms .* ms .*B .*B$", done.stdout, re.M), done.stdout
    assert f"torch {torch.__version__}" in done.stdout and "Links: " in done.stdout


def with_a_wrong_kernel(folder):
    findings, plans = [], {"data": ("dp=1", "float32")}
    with (
        mock.patch.dict(FORMS, Gelu=lambda site, x, approximate: x.relu()),
        mock.patch.multiple(examination, calibrate=layout_of, _plans=lambda devices: plans),
    ):
        examination.Examination(torch.device("cpu"), folder).run(findings.append)
    return findings


@pytest.mark.slow
def test_a_wrong_kernel_is_found(ranks, tmp_path):
    [[*others, last]] = ranks.run(1, with_a_wrong_kernel, tmp_path)
    assert all(each.passed for each in others)
    assert not last.passed and last.line.startswith("FAILED  data")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--devices", 0), "--devices"),
        (("--devices", 5000, "--accelerator", "cpu"), "the limit is"),
        (("--devices", 5000, "--accelerator", "cuda"), "needs a GPU for each device"),
    ],
)
def test_devices_that_cannot_be_tested_are_refused(options, words):
    result = invoke("doctor", *options, status=2)
    assert words in result.stderr
