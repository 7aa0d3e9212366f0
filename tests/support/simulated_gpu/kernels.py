"""The kernels in which an H100 differs from a CPU. Each takes the operator and its arguments."""

from functools import partial

import torch
from torch.nn.attention import SDPBackend

from tests.support.simulated_gpu.record import RECORD


def choose_attention(q, k, v, mask=None, dropout=0.0, *_, **__):
    """As `sdp_utils.cpp` does. It follows `sdpa_kernel`, and reads nothing but shapes."""
    flags, size, is_half = torch.backends.cuda, q.shape[3], q.itemsize == 2
    fits_cudnn = size <= 128 and k.shape[2] > 1 and (16 * dropout).is_integer()
    if flags.cudnn_sdp_enabled() and is_half and fits_cudnn:
        return int(SDPBackend.CUDNN_ATTENTION)
    if flags.flash_sdp_enabled() and is_half and mask is None:
        return int(SDPBackend.FLASH_ATTENTION)
    is_possible = flags.mem_efficient_sdp_enabled() and q.itemsize <= 4
    return int(SDPBackend.EFFICIENT_ATTENTION if is_possible else SDPBackend.MATH)


def _check_operands(kernel, q, k, v, mask, causal):
    for x in (q, k, v, mask) if kernel == "efficient" and mask is not None else (q, k, v):
        steps = [stride for stride, size in zip(x.stride()[:3], x.shape, strict=False) if size > 1]
        is_aligned = not any(n * x.itemsize % 16 for n in (x.storage_offset(), *steps))
        RECORD.require(is_aligned and x.stride(3) == 1, f"{kernel} attention is not aligned")
    RECORD.require(not causal or q.shape[2] == k.shape[2], "the causal flag needs a square")
    RECORD.require(mask is None or mask.dtype == q.dtype, "the mask has another dtype")
    if kernel == "efficient":
        RECORD.require(q.shape[1] == k.shape[1], "efficient attention has no shared heads")
        is_whole = mask is None or mask.shape == (*q.shape[:3], k.shape[2])
        RECORD.require(is_whole, "efficient attention does not broadcast its mask")
    else:
        RECORD.require(q.itemsize == 2, f"{kernel} attention needs 16 bits")
        RECORD.require(mask is None or kernel == "cudnn", "flash attention takes no mask")


def _for_each_head(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _scores(q, k, mask, causal, scale):
    scores = q.float() @ _for_each_head(k, q).mT * scale + (0 if mask is None else mask.float())
    later = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(later, -torch.inf) if causal else scores


def _factors(kernel, shape, dropout, seed):
    """Each kernel has masks of its own, which follow from the seed and the shape."""
    if not dropout:
        return 1
    generator = torch.Generator().manual_seed(int(seed) + len(kernel))
    return (torch.rand(shape, generator=generator) >= dropout) / (1 - dropout)


def _by_position(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _attend(kernel, q, k, v, mask, dropout, causal, scale):
    """A row that minus infinity hides wholly gives NaN, as it does in some versions of cuDNN."""
    _check_operands(kernel, q, k, v, mask, causal)
    scores, seed = _scores(q, k, mask, causal, scale), torch.randint(2**31, ())
    weights = scores.softmax(3) * _factors(kernel, scores.shape, dropout, seed)
    y = (weights @ _for_each_head(v, q)).to(q.dtype)
    y = _by_position(y) if kernel == "efficient" else torch.empty_like(q).copy_(y)
    return y, scores.logsumexp(3), seed


def _gradients(kernel, g, q, k, v, mask, y, logsumexp, seed, dropout, causal, scale):
    _check_operands(kernel, q, k, v, mask, causal)
    RECORD.require(logsumexp.dtype == torch.float32, "logsumexp must be float32")
    RECORD.require(logsumexp.is_contiguous(), "logsumexp must be contiguous")
    RECORD.require(g.dtype == y.dtype == q.dtype, "attention's gradient is given mixed dtypes")
    if kernel != "flash":  # They step through `out` as through the result of their forward pass.
        like = _by_position(y) if kernel == "efficient" else torch.empty_like(q)
        strides = zip(y.stride(), like.stride(), y.shape, strict=True)
        is_alike = all(a == b or size == 1 for a, b, size in strides)
        RECORD.require(is_alike, f"{kernel} attention's gradient ignores the strides of `out`")
    scores, g = _scores(q, k, mask, causal, scale), g.float()
    weights = (scores - logsumexp.flatten(2)[:, :, : q.shape[2], None]).exp()
    factors = _factors(kernel, scores.shape, dropout, seed)
    means = (g * y).sum(3, keepdim=True)
    of_scores = weights * (g @ _for_each_head(v, q).mT * factors - means) * scale
    of_k, of_v = of_scores.mT @ q.float(), (weights * factors).mT @ g
    shared = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (of_k, of_v))
    return tuple(_by_position(x.to(q.dtype)) for x in (of_scores @ _for_each_head(k, q), *shared))


def _flash(op, q, k, v, dropout=0.0, causal=False, *, scale):
    y, logsumexp, seed = _attend("flash", q, k, v, None, dropout, causal, scale)
    return y, logsumexp, None, None, q.shape[2], k.shape[2], seed.repeat(2), seed * 0, None


def _flash_backward(op, g, q, k, v, y, logsumexp, *more, scale):
    *_, dropout, causal, state, _ = more
    return _gradients("flash", g, q, k, v, None, y, logsumexp, state[0], dropout, causal, scale)


def _cudnn(op, q, k, v, mask, with_logsumexp, dropout=0.0, causal=False, *, scale):
    y, logsumexp, seed = _attend("cudnn", q, k, v, mask, dropout, causal, scale)
    return y, logsumexp[..., None], None, None, q.shape[2], k.shape[2], seed, seed * 0, None


def _cudnn_backward(op, g, q, k, v, y, logsumexp, seed, offset, mask, *more, scale):
    return _gradients("cudnn", g, q, k, v, mask, y, logsumexp, seed, *more[-2:], scale)


def _efficient(op, q, k, v, mask, with_logsumexp, dropout=0.0, causal=False, *, scale):
    y, logsumexp, seed = _attend("efficient", q, k, v, mask, dropout, causal, scale)
    padded = torch.nn.functional.pad(logsumexp, (0, -q.shape[2] % 32), value=torch.inf)
    return y, padded, seed, seed * 0


def _efficient_backward(op, g, q, k, v, mask, y, logsumexp, seed, offset, dropout, *more, scale):
    RECORD.require(not logsumexp.shape[2] % 32, "efficient attention needs a padded logsumexp")
    causal = more[1:] == (True,)
    found = _gradients("efficient", g, q, k, v, mask, y, logsumexp, seed, dropout, causal, scale)
    return *found, None


def _rms_norm(op, x, shape, weight, epsilon):
    epsilon = torch.finfo(x.dtype).eps if epsilon is None else epsilon
    inverse = (x.float().square().mean([*range(-len(shape), 0)], keepdim=True) + epsilon).rsqrt()
    return (x * inverse * weight).to(x.dtype).contiguous(), inverse.contiguous()


def _rms_norm_backward(op, g, x, shape, inverse, weight, wanted):
    RECORD.require(g.dtype == x.dtype == weight.dtype, "RMSNorm's gradient is given mixed dtypes")
    scaled, normal = g.float() * weight, x.float() * inverse
    mean = (scaled * normal).mean([*range(-len(shape), 0)], keepdim=True)
    of_weight = (g * normal).sum_to_size(weight.shape).to(weight.dtype)
    return (inverse * (scaled - normal * mean)).to(x.dtype).contiguous(), of_weight


def _layer_norm(first, op, *args):
    """Its statistics are float32 whatever its parameters are, which stand from `first` on."""
    given = args[first : first + 2]
    wide = [x.float() if x is not None and x.itemsize == 2 else x for x in given]
    results = op(*args[:first], *wide, *args[first + 2 :])
    if op is torch.ops.aten.native_layer_norm.default:
        return results
    return tuple(None if x is None else x.to(args[0].dtype) for x in results)


def _index_add_(op, x, axis, index, rows, **options):
    """Each row is added by an atomic of the tensor's own dtype, so every sum is rounded."""
    if x.itemsize > 2:
        return op(x, axis, index, rows, **options)
    for position, row in zip(index.tolist(), rows.unbind(axis), strict=True):
        x.select(axis, position).add_(row)
    return x


def _rounding_each_term(op, x, *args, **options):
    is_narrow = x.is_floating_point() and x.itemsize == 2
    is_sum = "index_put" not in str(op) or args[2:] == (True,)
    has_one_term = "scatter" in str(op) and args[1].shape[args[0]] == 1
    RECORD.require(not (is_narrow and is_sum) or has_one_term, f"{op} sums in 16 bits")
    return op(x, *args, **options)


def _with_tf32(library, op, *args, **options):
    def rounded(x):
        if not (torch.is_tensor(x) and x.dtype == torch.float32 and x.ndim > 1):
            return x
        return (x.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)

    return op(*(map(rounded, args) if library.fp32_precision == "tf32" else args), **options)


_SDPA = "_scaled_dot_product_"
KERNELS = {
    "_fused_sdp_choice": lambda op, *args, **options: choose_attention(*args, **options),
    f"{_SDPA}flash_attention": _flash,
    f"{_SDPA}flash_attention_backward": _flash_backward,
    f"{_SDPA}cudnn_attention": _cudnn,
    f"{_SDPA}cudnn_attention_backward": _cudnn_backward,
    f"{_SDPA}efficient_attention": _efficient,
    f"{_SDPA}efficient_attention_backward": _efficient_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "native_layer_norm": partial(_layer_norm, 2),
    "native_layer_norm_backward": partial(_layer_norm, 5),
    "index_add_": _index_add_,
    **dict.fromkeys(
        ("scatter_add_", "scatter_reduce", "index_put_", "cumsum"), _rounding_each_term
    ),
    **dict.fromkeys(("mm", "bmm", "addmm"), partial(_with_tf32, torch.backends.cuda.matmul)),
    "convolution": partial(_with_tf32, torch.backends.cudnn.conv),
}
