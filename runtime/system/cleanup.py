"""Cleans up even if this process is killed."""

from __future__ import annotations

import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# It reads process ids until its input ends, which it does however the parent ends. It runs in the
# background of a session of its own, since Ray kills the children and the group of a worker. After
# a kill it sweeps for half a minute: a worker that was just starting makes its folders again.
_SCRIPT = """
exec 3<&0
(
  orphans=
  while read -r line <&3; do
    [ "$line" = done ] && exec rm -rf -- "$@"
    orphans="$orphans $line"
  done
  [ -z "$orphans" ] || kill -KILL $orphans
  left=30
  while [ $# -gt 0 ] && [ $((left -= 1)) -gt 0 ]; do rm -rf -- "$@"; sleep 1; done
  rm -rf -- "$@"
) &
"""


@contextmanager
def removing(paths: Iterable[Path]) -> Iterator[Callable[[int], None]]:
    """These files and folders go when the block ends, or the process. Create them inside it.

    Yields what to call with the id of a process that must end if this one is killed in the block.
    """
    cleaner = subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "shardtune-cleaner", *paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )
    cleaner.wait()
    try:
        yield lambda pid: print(pid, file=cleaner.stdin, flush=True)
    finally:
        cleaner.communicate("done\n")
