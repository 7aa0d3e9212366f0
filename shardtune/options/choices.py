"""The values that options accept. This module imports nothing, so `--help` can read it."""

SAMPLERS = ("tpe", "random", "grid")
LOSSES = ("mse", "cross-entropy", "causal-lm")
OPTIMIZERS = ("sgd", "momentum", "nesterov", "adam", "adamw")
PASSES = (
    "fuse-attention",
    "expand",
    "concat-matmul",
    "channels-last",
    "fuse-collectives",
    "overlap",
    "shard-optimizer",
)
RECOMPUTE = ("none", "attention", "cheap", "layers")
SCHEDULES = ("gpipe", "1f1b", "interleaved")
DEVICE_PROFILES = ("cpu", "ascend")
TRANSPORTS = ("auto", "tcp", "ray")
BACKENDS = ("numpy", "torch")
ACCELERATORS = ("cpu", "cuda")
DTYPES = ("float32", "bfloat16")
TARGETS = ("jax", "dtensor", "mindspore", "megatron")
