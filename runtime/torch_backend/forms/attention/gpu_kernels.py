"""Calls a GPU's fused attention kernels: cuDNN's, flash attention and memory-efficient attention.

These functions run within a step, on tensors. They give the three kernels one signature, and their
operands the layouts that PyTorch's own autograd would.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from opgraph.ops.attention_calls import HEAD_ALIGNMENT

aten = torch.ops.aten
Tensor = torch.Tensor

_NAMES = {
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
}
_PROBE_LENGTH = 128
_LOGSUMEXP_ALIGNMENT = 32
"""Memory-efficient attention pads each head's logsumexp to a multiple of this."""


@cache
def chosen_kernel(
    device: torch.device, dtype: torch.dtype, size: int, masked: bool, dropout: float, single: bool
) -> str | None:
    """The kernel that `scaled_dot_product_attention` picks for training, with heads of this size.
    `single` means one query or one key. The answer is kept, so a gradient gets the same kernel."""
    length = 1 if single else _PROBE_LENGTH
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.empty(1, 1, length, size, dtype=dtype, device=device, requires_grad=True)
        mask = torch.empty(1, 1, length, length, dtype=dtype, device=device) if masked else None
        return _NAMES.get(aten._fused_sdp_choice.default(x, x, x, mask, dropout))


def _by_position(x: Tensor) -> Tensor:
    """Dense, with the heads of one position side by side, which is how kernels write results."""
    return _aligned(x.transpose(1, 2).contiguous()).transpose(1, 2)


def _aligned(x: Tensor) -> Tensor:
    *outer, inner = x.stride()
    is_aligned = all(stride and not stride % HEAD_ALIGNMENT for stride in outer)
    if inner == 1 and is_aligned and not x.storage_offset() % HEAD_ALIGNMENT:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _widened(x: Tensor, like: Tensor) -> Tensor:
    """With zeros up to the keys' size, since flash attention takes no narrower values."""
    missing = like.shape[3] - x.shape[3]
    return aten.constant_pad_nd.default(x, [0, missing]) if missing else x


def _narrowed(x: Tensor, like: Tensor) -> Tensor:
    return x if x.shape[3] == like.shape[3] else _by_position(x[..., : like.shape[3]])


def _operands(kernel: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
    """cuDNN and flash attention give their result the order of `q`, so that is fixed here."""
    q, k, v = _aligned(q), _aligned(k), _aligned(_widened(v, k))
    if q.stride(1) > q.stride(2):
        q = _by_position(q)
    if kernel != "efficient":
        return q, k, v, mask
    if q.shape[1] > k.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if mask is not None:
        keys = k.shape[2]
        if keys % HEAD_ALIGNMENT:
            mask = aten.constant_pad_nd.default(mask, [0, -keys % HEAD_ALIGNMENT])[..., :keys]
        mask = mask.expand(*q.shape[:3], keys)
    return q, k, v, mask


def _launch(
    kernel: str, operands: tuple[Any, ...], causal: bool, scale: float, dropout: float
) -> tuple[Any, ...]:
    """The result, its logsumexp, and the two tensors that say which random numbers it drew."""
    if kernel == "efficient":
        efficient = aten._scaled_dot_product_efficient_attention.default
        return efficient(*operands, True, dropout, causal, scale=scale)
    if kernel == "flash":
        flash = aten._scaled_dot_product_flash_attention.default
        found = flash(*operands[:3], dropout, causal, scale=scale)
    else:
        cudnn = aten._scaled_dot_product_cudnn_attention.default
        found = cudnn(*operands, True, dropout, causal, scale=scale)
    return found[0], found[1], found[6], found[7]


def forward(
    kernel: str, inputs: tuple[Any, ...], causal: bool, scale: float, dropout: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`inputs` are q, k, v and a mask to add, which may be None."""
    y, logsumexp, *_ = _launch(kernel, _operands(kernel, *inputs), causal, scale, dropout)
    return _narrowed(y, inputs[2]), logsumexp.flatten(2)[:, :, : y.shape[2]]


def backward(
    kernel: str,
    inputs: tuple[Any, ...],
    results: tuple[Tensor, Tensor, Tensor],
    causal: bool,
    scale: float,
    dropout: float = 0.0,
    drawn: tuple[Any, ...] = (),
) -> tuple[Tensor, ...]:
    """`results` are the result's gradient, the result and its logsumexp."""
    q, k, v, mask = _operands(kernel, *inputs)
    # The backward kernels do not read all of these strides, but assume them.
    g, y = (_by_position(_widened(each, k)) for each in results[:2])
    logsumexp = results[2].contiguous()
    drawn = drawn or (q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64))
    lengths = None, None, q.shape[2], k.shape[2]
    if kernel == "flash":
        of_q, of_k, of_v = aten._scaled_dot_product_flash_attention_backward.default(
            g, q, k, v, y, logsumexp, *lengths, dropout, causal, *drawn, scale=scale
        )
    elif kernel == "cudnn":
        cudnn = aten._scaled_dot_product_cudnn_attention_backward.default
        saved = y, logsumexp[..., None], *drawn, mask
        of_q, of_k, of_v = cudnn(g, q, k, v, *saved, *lengths, dropout, causal, scale=scale)
    else:
        efficient = aten._scaled_dot_product_efficient_attention_backward.default
        padding = [0, -q.shape[2] % _LOGSUMEXP_ALIGNMENT]
        padded = aten.constant_pad_nd.default(logsumexp, padding, torch.inf)
        wanted = [True, True, True, False]
        of_q, of_k, of_v, _ = efficient(
            g, q, k, v, mask, y, padded, *drawn, dropout, wanted, causal, scale=scale
        )
        key_heads = inputs[1].shape[1]
        if key_heads < q.shape[1]:
            of_k, of_v = (x.unflatten(1, (key_heads, -1)).sum(2) for x in (of_k, of_v))
    return of_q, of_k, _narrowed(of_v, inputs[2])


@contextmanager
def _seeded(device: torch.device, stream: tuple[int, ...]) -> Iterator[None]:
    """The kernels draw from the GPU's default generator, whose state is on the host."""
    generator = torch.cuda.default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed(hash(stream) % 2**63)  # Hashes of integers are equal in all processes.
    try:
        yield
    finally:
        generator.set_state(state)


def forward_with_dropout(
    stream: tuple[int, ...], kernel: str, inputs: tuple[Any, ...], *settings: Any
) -> tuple[Tensor, Tensor]:
    """Calls with the same `stream` and shapes draw the same mask."""
    with _seeded(inputs[0].device, stream):
        return forward(kernel, inputs, *settings)


def backward_with_dropout(
    stream: tuple[int, ...],
    kernel: str,
    inputs: tuple[Any, ...],
    results: tuple[Tensor, Tensor, Tensor],
    causal: bool,
    scale: float,
    dropout: float,
) -> tuple[Tensor, ...]:
    """Each kernel has its own record of the generator's state. A tiny forward call makes that
    record again, so nothing needs to be saved."""
    tiny = inputs[0].new_zeros(1, 1, HEAD_ALIGNMENT, inputs[0].shape[3])
    with _seeded(tiny.device, stream):
        drawn = _launch(kernel, (tiny, tiny, tiny, None), False, scale, dropout)[2:]
    return backward(kernel, inputs, results, causal, scale, dropout, drawn)
