"""A model for the job example: a residual block."""

from shardtune import Builder


def build(batch=256, width=512):
    b = Builder()
    x = b.input("x", (batch, width))
    hidden = (x @ b.weight("up", (width, 4 * width))).apply("Relu")
    return b.finish({"y": x + hidden @ b.weight("down", (4 * width, width))})
