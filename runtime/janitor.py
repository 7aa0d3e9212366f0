"""Removes files even if this process is killed."""

from __future__ import annotations

import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# It waits for the end of its input, which comes however the parent ends. It runs in the
# background of a session of its own, since Ray kills the children and the group of a worker. After
# a kill it sweeps for a while, because the parent's dying children may still write.
_SCRIPT = """
exec 3<&0
(
  read -r orderly <&3
  rm -rf -- "$@"
  [ -n "$orderly" ] || for _ in 1 2 3; do sleep 1; rm -rf -- "$@"; done
) &
"""


@contextmanager
def removing(paths: Iterable[Path]) -> Iterator[None]:
    """These files and folders go when the block ends, or the process. Create them inside it."""
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "shardtune-janitor", *paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    janitor.wait()
    try:
        yield
    finally:
        janitor.communicate(b"done\n")
