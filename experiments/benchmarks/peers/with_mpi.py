"""Collectives in Open MPI. Run under mpirun; rank 0 reads the requests."""

import json
import sys
import time

import numpy as np
from mpi4py import MPI
from protocol import answer

WORLD = MPI.COMM_WORLD


def collective(op, elements):
    """`elements` is the size of the whole tensor."""
    part = elements // WORLD.size
    function, have, want = {
        "AllReduce": (WORLD.Allreduce, elements, elements),
        "ReduceScatter": (WORLD.Reduce_scatter_block, elements, part),
        "AllGather": (WORLD.Allgather, part, elements),
    }[op]
    x, out = np.full(have, WORLD.rank + 1, np.float32), np.zeros(want, np.float32)
    return function, [x, MPI.FLOAT], [out, MPI.FLOAT]


def next_request():
    """Waits asleep: MPI would spin, and take the cores from whoever is being timed."""
    line = sys.stdin.readline().strip() if WORLD.rank == 0 else None
    ready = WORLD.Ibarrier()
    while not ready.Test():
        time.sleep(0.02)
    return WORLD.bcast(line)


def main():
    if WORLD.rank == 0:
        answer(MPI.Get_library_version().split(",")[0])
    while line := next_request():
        op, elements, count = json.loads(line)
        function, x, out = collective(op, elements)
        seconds = []
        for _ in range(count):
            WORLD.Barrier()
            start = time.perf_counter()
            function(x, out)
            seconds.append(time.perf_counter() - start)
        everyone = WORLD.gather(seconds)
        if WORLD.rank == 0:
            answer({"seconds": np.max(everyone, axis=0).tolist(), "mean": float(out[0].mean())})


if __name__ == "__main__":
    main()
