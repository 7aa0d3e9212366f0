"""Forms of softmax and layer normalisation, as PyTorch's fused kernels."""

from __future__ import annotations

import torch

from runtime.torch_backend.forms.site import Form, Operand, Site

aten = torch.ops.aten


def _softmax_grad(site: Site, g: Operand, y: Operand, axis: int) -> Operand:
    # A row that is masked throughout has NaNs, which must not come back through the gradient.
    weights = torch.nan_to_num(y, 0.0).relu_()
    return aten._softmax_backward_data.default(g, weights, axis, site.dtype)


def _per_feature(x: Operand, axis: int, *parameters: Operand) -> bool:
    """Whether these have exactly the normalised shape, as the fused kernels need."""
    return all(each.shape == x.shape[axis:] and each.dtype == x.dtype for each in parameters)


def _for_kernel(site: Site, parameter: Operand) -> Operand:
    """The CPU's kernels keep their statistics in float32 only if the parameters are in it."""
    narrow = site.device.type == "cpu" and site.dtype.itemsize < 4
    return parameter.float() if narrow else parameter


def _layer_norm(
    site: Site, x: Operand, scale: Operand, bias: Operand, axis: int, epsilon: float
) -> list[Operand]:
    if not _per_feature(x, axis, scale, bias):
        return NotImplemented
    scale, bias = _for_kernel(site, scale), _for_kernel(site, bias)
    results = aten.native_layer_norm.default(x, list(x.shape[axis:]), scale, bias, epsilon)
    variance = results[2].pow(-2).sub_(epsilon).clamp_min_(0)
    return [results[0], results[1].to(site.dtypes[1]), variance.to(site.dtypes[2])]


def _layer_norm_grad(
    site: Site,
    g: Operand,
    x: Operand,
    scale: Operand,
    mean: Operand,
    variance: Operand,
    axis: int,
    epsilon: float,
) -> list[Operand]:
    if not _per_feature(x, axis, scale) or mean.dtype.itemsize < 4:
        return NotImplemented
    scale = _for_kernel(site, scale)
    inverse = (variance + epsilon).rsqrt_().contiguous()
    of_x = aten.native_layer_norm_backward.default(
        g, x, list(x.shape[axis:]), mean.contiguous(), inverse, scale, None, [True, False, False]
    )[0]
    return [of_x, (x - mean).mul_(inverse).mul_(g).to(site.dtypes[1])]


def _has_rms_kernels(site: Site, x: Operand, scale: Operand, axis: int) -> bool:
    """PyTorch has them for GPUs only."""
    is_recent = hasattr(aten, "_fused_rms_norm_backward")
    return site.device.type != "cpu" and is_recent and _per_feature(x, axis, scale)


def _is_plain_on_cpu(site: Site, x: Operand, scale: Operand, axis: int) -> bool:
    """Whether a few of the CPU's kernels do the work in fewer passes than the expansion."""
    is_wide = site.device.type == "cpu" and x.dtype.itemsize >= 4 and site.in_place
    return is_wide and len(scale.shape) == 1 and _per_feature(x, axis, scale)


def _rms_norm(site: Site, x: Operand, scale: Operand, axis: int, epsilon: float) -> list[Operand]:
    if _is_plain_on_cpu(site, x, scale, axis):
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        inverse = squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()
        return [(x * inverse).mul_(scale), inverse]
    if not _has_rms_kernels(site, x, scale, axis):
        return NotImplemented
    results = aten._fused_rms_norm.default(x, list(x.shape[axis:]), scale, epsilon)
    return [results[0], results[1].view(site.shapes[1])]


def _rms_norm_grad(
    site: Site, g: Operand, x: Operand, scale: Operand, inverse: Operand, axis: int, epsilon: float
) -> list[Operand]:
    if _is_plain_on_cpu(site, x, scale, axis):
        terms = (x * inverse).mul_(g)
        along = (terms @ scale).unsqueeze(-1).mul_(inverse).div_(-x.shape[-1])
        return [(g * scale).addcmul_(x, along).mul_(inverse), terms]
    if not _has_rms_kernels(site, x, scale, axis):
        return NotImplemented
    arguments = g, x, list(x.shape[axis:]), inverse.contiguous(), scale, [True, False]
    of_x = aten._fused_rms_norm_backward.default(*arguments)[0]
    return [of_x, (x * inverse.to(x.dtype)).mul_(g).to(site.dtypes[1])]


FORMS: dict[str, Form] = {
    "LayerNorm": _layer_norm,
    "LayerNormGrad": _layer_norm_grad,
    "LogSoftmax": lambda site, x, axis: torch.log_softmax(x, axis),
    "RMSNorm": _rms_norm,
    "RMSNormGrad": _rms_norm_grad,
    "Softmax": lambda site, x, axis: torch.softmax(x, axis),
    "SoftmaxGrad": _softmax_grad,
}
