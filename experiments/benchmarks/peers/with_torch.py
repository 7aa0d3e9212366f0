"""A training step of `mlp` or `gpt` in PyTorch: DDP and DTensor over Gloo, a thread per rank."""

import json
import multiprocessing
import os
import sys
import tempfile

import numpy as np
import torch
import torch.distributed as dist
from protocol import LR, MOMENTUM, answer, serve
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional


class Model(nn.Module):
    def __init__(self, kind, sizes, weights):
        super().__init__()
        self.kind, self.sizes, self.parts = kind, sizes, nn.ModuleDict()
        for name, array in weights.items():
            module, last = name.rsplit(".", 1)
            if last == "bias":
                continue
            bias = weights.get(f"{module}.bias")
            if module == "embed":
                module, part = name, nn.Embedding(*array.shape)
            elif array.ndim == 1:
                part = nn.LayerNorm(len(array))
            else:
                part, array = nn.Linear(*array.shape, bias=bias is not None), array.T
            part.weight.data = torch.tensor(np.ascontiguousarray(array))
            if bias is not None:
                part.bias.data = torch.tensor(bias)
            self.parts[module.replace(".", "_")] = part

    def forward(self, batch):
        return self.mlp(batch) if self.kind == "mlp" else self.gpt(batch)

    def mlp(self, batch):
        x = batch["x"]
        for layer in range(self.sizes["layers"]):
            x = self.parts[f"layers_{layer}_down"](self.parts[f"layers_{layer}_up"](x).relu())
        return functional.mse_loss(x, batch["labels"])

    def gpt(self, batch):
        p, size = self.parts, self.sizes["width"] // self.sizes["heads"]
        rows, length = batch["input_ids"].shape
        x = p["embed_tokens"](batch["input_ids"]) + p["embed_positions"].weight[:length]
        for layer in range(self.sizes["layers"]):
            name = f"layers_{layer}"
            normal = p[f"{name}_norm1"](x)
            projected = (p[f"{name}_attention_{part}"](normal) for part in "qkv")
            q, k, v = (each.view(rows, length, -1, size).transpose(1, 2) for each in projected)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + p[f"{name}_attention_out"](mixed.transpose(1, 2).flatten(2))
            hidden = p[f"{name}_mlp_up"](p[f"{name}_norm2"](x))
            x = x + p[f"{name}_mlp_down"](functional.gelu(hidden, approximate="tanh"))
        following = functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
        return functional.cross_entropy(p["head"](p["norm"](x)).flatten(0, 1), following.flatten())


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def make_step(model, batch):
    # The fused update is the fastest, but takes no DTensors, so it gets their local shards.
    shards = {parameter: local(parameter.detach()) for parameter in model.parameters()}
    optimizer = torch.optim.SGD(list(shards.values()), LR, MOMENTUM, fused=True)

    def step():
        for parameter, shard in shards.items():
            parameter.grad = shard.grad = None
        loss = model(batch)
        loss.backward()
        for parameter, shard in shards.items():
            shard.grad = local(parameter.grad).contiguous()
        optimizer.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        return total / 2

    return step


def rank_main(rank, store, requests, arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    kind, sizes, weights = arguments[0], json.loads(arguments[1]), dict(np.load(arguments[2]))
    batch = {name: torch.tensor(array) for name, array in np.load(arguments[3]).items()}
    whole, split = Model(kind, sizes, weights), Model(kind, sizes, weights)
    styles = dict.fromkeys(("up", "q", "k", "v"), ColwiseParallel)
    styles |= dict.fromkeys(("down", "out"), RowwiseParallel)
    plan = {
        f"parts.{n}": styles[last]() for n in split.parts if (last := n.split("_")[-1]) in styles
    }
    ddp = nn.parallel.DistributedDataParallel(whole, gradient_as_bucket_view=True)
    variants = {
        "DDP": make_step(ddp, {name: array.chunk(2)[rank] for name, array in batch.items()}),
        "DTensor": make_step(parallelize_module(split, init_device_mesh("cpu", (2,)), plan), batch),
    }
    serve(variants, requests, answer if rank == 0 else lambda data: None)
    dist.destroy_process_group()


def follow(store, queue, arguments):
    rank_main(1, store, iter(queue.get, None), arguments)


def relayed(queue):
    for line in sys.stdin:
        queue.put(line)
        yield line
    queue.put(None)


def main():
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        store = f"{folder}/store"
        other = context.Process(target=follow, args=(store, queue, sys.argv[1:]), daemon=True)
        other.start()
        rank_main(0, store, relayed(queue), sys.argv[1:])
        other.join()


if __name__ == "__main__":
    main()
