"""One rank of Gloo, which times a collective for each line of JSON that it is sent.

A line also names a scheduling policy. Gloo's threads share one core here, and under the default
policy small collectives take milliseconds.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def collective(op, elements, size):
    whole, part = torch.ones(elements), torch.ones(elements // size)
    return {
        "AllReduce": lambda: dist.all_reduce(whole),
        "ReduceScatter": lambda: dist.reduce_scatter_tensor(part, whole),
        "AllGather": lambda: dist.all_gather_into_tensor(whole, part),
    }[op]


def main():
    rank, size, store = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    for line in sys.stdin:
        policy, op, elements, count = json.loads(line)
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setscheduler(int(thread.name), policy, os.sched_param(0))
        call, seconds = collective(op, elements, size), []
        for _ in range(count):
            dist.barrier()
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    main()
