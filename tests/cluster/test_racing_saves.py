"""Processes that save into one folder or URI at once. The S3 server is moto's, on loopback."""

import subprocess
import sys

import pytest

from shardtune.storage.checkpoints.reader import StoredTensors
from shardtune.storage.location import locate

SAVES = 2
JOB = """
import sys
import numpy as np
from opgraph.errors import RunError
from opgraph.ir.box import whole_box
from shardtune.storage import locks
from shardtune.storage.checkpoints.contents import Contents
from shardtune.storage.checkpoints.format import Manifest, Piece, has_manifest
from shardtune.storage.checkpoints.reader import StoredTensors
from shardtune.storage.checkpoints.writer import reserved, write_pieces
from shardtune.storage.location import locate

def add_one(writer):
    before = StoredTensors.open(folder).read("n") if has_manifest(folder) else 0
    blocks = {"n": [np.int64(before + 1)]}
    with writer.saving() as parts:
        sums = write_pieces(folder, parts, 0, {"n": (np.dtype("int64"), ())}, blocks.get)
        writer.commit(Manifest(parts, {"n": [Piece(0, whole_box(()))]}, {0: sums}, Contents()))

locks._RENEWAL_SECONDS = 0.2
folder, left = locate(sys.argv[1]), int(sys.argv[2])
print("ready", flush=True)
sys.stdin.read()
while left:
    try:
        with reserved(folder) as writer:
            add_one(writer)
        left -= 1
    except RunError as error:
        if "another training is writing" not in str(error):
            raise
"""


@pytest.mark.parametrize("is_remote", [False, True])
def test_no_save_that_succeeded_is_lost(is_remote, tmp_path, request):
    """Each save adds one to what the last has stored."""
    where = request.getfixturevalue("s3")("raced") if is_remote else str(tmp_path)
    command = [sys.executable, "-c", JOB, where, str(SAVES)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        for job in (first, second):
            job.stdout.readline()
        for job in (first, second):
            job.stdin.close()
    assert first.returncode == second.returncode == 0
    assert StoredTensors.open(where).read("n") == 2 * SAVES
    assert len([name for name in locate(where).names() if name != ".lock"]) == 2
