"""What the cost model prices for a GPU is what the emitted graphs do, at real sizes."""

from collections import Counter
from dataclasses import replace

import pytest
import transformers

import shardtune
from opgraph.build.builder import Builder
from opgraph.ir.box import coordinates
from opgraph.ops.collectives import COLLECTIVES
from passes.compile import compile_plan
from shardtune.storage.runs.reader import RunFolder
from strategy.cost.gpu_attention import EmittedAttention
from strategy.cost.model import CostModel
from strategy.cost.presets import preset
from strategy.cost.torch_kernels import CUBLAS_BYTES
from tests.support.on_meta import emitted

LLAMA = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
MODELS = {
    "llama-8b": (transformers.LlamaConfig(**LLAMA, max_position_embeddings=8192), 8, 8, 4096),
    "gpt2": (transformers.GPT2Config(), 4, 16, 1024),
    "short-gpt2": (transformers.GPT2Config(n_layer=1), 4, 16, 1024),
}
"""Each with its devices, rows and length. GPT-2 has dropout."""
RECIPES = {"fsdp": "dp={},zero=3", "tensor": "tp={}", "context": "cp={}"}
CASES = [
    pytest.param(model, kind, marks=pytest.mark.slow)
    for model in ("llama-8b", "gpt2")
    for kind in RECIPES
]


@pytest.mark.parametrize(("model", "kind"), [("short-gpt2", "context"), *CASES])
def test_kernels_bytes_and_peak_are_those_that_were_priced(model, kind, tmp_path):
    config, devices, rows, length = MODELS[model]
    config.architectures = ["LlamaForCausalLM" if "llama" in model else "GPT2LMHeadModel"]
    config.save_pretrained(tmp_path / "model")
    options = {"train": True, "optimizer": "adamw", "dtype": "bfloat16", "predict_only": True}
    options |= {"recipes": [RECIPES[kind].format(devices)], "trials": 1, "out": tmp_path / "run"}
    sizes = {"batch": rows, "sequence": length}
    shardtune.search(f"hf:{tmp_path}/model", cluster=f"h100:1x{devices}", dims=sizes, **options)
    folder, hardware = RunFolder(tmp_path / "run"), preset("h100", 1, devices)
    job = compile_plan(folder.plan(0), "torch").job
    mesh, graph, cost = job.program.mesh, job.program.graph, CostModel(hardware, devices=devices)
    at, kernels, moved = {**graph.sizes, **coordinates(mesh, 0)}, Counter(), 0
    for node in graph.nodes:
        if node.op.is_attention:
            assert {"padding", "mask"} & set(node.attrs["operands"])
            priced = EmittedAttention(
                hardware, replace(node, inputs=[x.at(at) for x in node.inputs])
            )
            kernels[priced.kernel] += len(priced.calls) * job.repeats(node)
        elif node.op in COLLECTIVES:
            moved += sum(cost.traffic(node, mesh, graph.sizes)) * job.repeats(node)
    # Prices are those of the busiest rank. The first has the largest shards, and under a causal
    # mask the last has the most keys to attend to.
    found = emitted(job, devices - 1 if kind == "context" else 0)
    peak = folder.results["predicted_peak_bytes"][0] - CUBLAS_BYTES
    print(kernels, moved / found.received_bytes, peak / found.peak_bytes, found.peak_bytes / 2**30)
    assert kernels and found.attention == kernels
    assert moved == pytest.approx(found.received_bytes, rel=0.05)
    assert peak == pytest.approx(found.peak_bytes, rel=0.05)


def seconds(device, operands=(), dropout=0.0):
    b, shape = Builder(), (8, 16, 4096, 128)
    types = {"padding": ((8, 4096), "bool"), "bias": ((1, 16, 4096, 4096), "bfloat16")}
    extras = {name: b.input(name, *types[name]) for name in operands}
    if dropout:
        extras["row_seeds"] = b.input("rows", (*shape[:3], 1), "int32")
        extras["column_seeds"] = b.input("columns", (4096,), "int32")
    x = b.input("x", shape, "bfloat16")
    y, _ = x.apply(
        "Attention", x, x, *extras.values(), operands=extras, causal=True, dropout=dropout
    )
    return CostModel(preset(device)).kernel(b.finish({"y": y}).nodes[0], {})


def test_attention_is_priced_as_the_kernel_that_it_gets():
    best = seconds("h100")
    assert 1.6 < seconds("h100", dropout=0.1) / best < 1.8, "flash attention, in place of cuDNN's"
    assert 1 < seconds("h100", ["padding"]) / best < 1.1, "the causal flag goes with the mask"
    assert seconds("h100", ["bias"]) > 20 * best, "the scores are written out"
    assert seconds("a100-80gb", dropout=0.1) == pytest.approx(seconds("a100-80gb"))
