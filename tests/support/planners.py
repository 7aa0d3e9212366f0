"""Models for the planner's tests."""

from opgraph.build.builder import Builder

LLAMA = {"batch": 16, "sequence": 2048, "width": 2048, "heads": 16, "kv_heads": 4, "layers": 8}
LLAMA |= {"hidden": 5632, "vocab": 32_000}


def two_kinds(layers, batch=512):
    """Every third layer is four times as wide inside."""
    b = Builder()
    x = b.input("x", (batch, 1024))
    for number in range(layers):
        name, hidden = f"layers.{number}", 4096 if number % 3 == 2 else 1024
        with b.scope(name):
            inner = (x @ b.weight(f"{name}.up", (1024, hidden))).apply("Relu")
            x = x + inner @ b.weight(f"{name}.down", (hidden, 1024))
    return b.finish({"y": x})
