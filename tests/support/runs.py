"""Small runs, for the tests of what reads a run."""

import onnx

import shardtune
from tests.support.onnx_files import model_of, normal

MLP = {"batch": 8, "width": 16, "hidden": 32, "layers": 3}
MEGATRON = {"*up.MatMul": "((2,1),(1,2))", "*Relu": "((2,2),)", "*down.MatMul": "((2,2),(2,1))"}
"""On a 2x2 mesh, splits `mlp`'s batch one way and its hidden features the other."""
AWKWARD = ["<script>alert(1)</script>", "[red]", "=1+1"]


def predicted(model, devices, out, **options):
    """The folder of a search that runs nothing."""
    return shardtune.search(model, devices, out=out, predict_only=True, **options).path


def awkward_model(folder):
    """A chain of products. Each has an awkward name, and so has its weight."""
    text = "(float[4,4] x) => (float[4,4] y) { p = MatMul(x, a) q = MatMul(p, b) y = MatMul(q, c) }"
    model = model_of(text, **{name: normal(4, 4, seed=ord(name)) for name in "abc"})
    for node, weight, name in zip(model.graph.node, model.graph.initializer, AWKWARD, strict=True):
        node.name, node.input[1], weight.name = name, f"{name}.weight", f"{name}.weight"
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr([name, "linear"]))
    onnx.save(model, folder / "<b>modèle à part.onnx")
    return folder / "<b>modèle à part.onnx"
