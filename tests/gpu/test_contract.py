"""The contract of a parallelized module, and the doctor's examination, on GPUs."""

import pytest
import torch
import torch.distributed as dist

from shardtune.pytorch.doctor.examination import Examination
from tests.support.habits import assert_keeps_the_contract

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["context", "pipeline"])
def test_every_habit_gives_what_one_process_gives(gpu_ranks, kind):
    assert_keeps_the_contract(gpu_ranks, kind, 2)


def examined(folder):
    device, findings = torch.device("cuda", dist.get_rank()), []
    torch.cuda.set_device(device)
    Examination(device, folder).run(findings.append)
    return findings


def test_the_doctor_finds_nothing_wrong(gpu_ranks, tmp_path):
    findings, _ = gpu_ranks.run(2, examined, tmp_path)
    text = "\n".join(each.line for each in findings)
    assert all(each.passed for each in findings), text
    assert text.count("\nok ") == 12 and "GPU 1: " in text
