"""Forms of the calls into PyTorch, and of the conditions that a model asserts."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from opgraph.errors import InputError
from opgraph.ops.torch_kernel import operator_named, run
from runtime.torch_backend.forms.site import Form, Operand, Site

Shapes = Sequence[tuple[int, ...]]
Attrs = Mapping[str, Any]

_LOG = logging.getLogger(__name__)


def _torch_call(site: Site, *operands: Operand, **attrs: Any) -> list[Operand]:
    operator_named(attrs["target"])
    dtypes, device = site.dtypes, site.device

    def results(shapes: Shapes, attrs: Attrs, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """They are copies, since later nodes may write over them."""
        wide = [x.float() if x.dtype == torch.bfloat16 else x for x in tensors]
        with torch.autocast(device.type, enabled=False):
            found = run(wide, shapes, attrs, device)
        return [
            y.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
            for y, dtype in zip(found, dtypes, strict=True)
        ]

    @torch.compiler.disable
    def torch_call(shapes: Shapes, attrs: Attrs, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """The results, and then whether the call failed. The step must go on even if it did."""
        try:
            made = results(shapes, attrs, *tensors)
            return [*made, torch.zeros((), dtype=torch.bool, device=device)]
        except InputError as error:
            _LOG.error("%s", error)
            pairs = zip(shapes, dtypes, strict=True)
            zeros = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in pairs]
            return [*zeros, torch.ones((), dtype=torch.bool, device=device)]

    proxies = [each for each in operands if isinstance(each, fx.Proxy)]
    arguments = site.shapes, attrs, *operands  # Only arguments follow the dynamic sizes.
    if not proxies:
        return results(site.shapes, attrs, *operands)
    found: Operand = proxies[0].tracer.create_proxy("call_function", torch_call, arguments, {})
    message = f"{attrs['target']} failed on this batch. PyTorch's own message was logged."
    site.check(found[len(dtypes)], 0, 1, message)
    return [found[index] for index in range(len(dtypes))]


def _check(site: Site, x: Operand, holds: Operand, message: str) -> Operand:
    site.check(~holds, 0, 1, message.replace("{", "{{").replace("}", "}}"))
    return x


FORMS: dict[str, Form] = {"Check": _check, "TorchCall": _torch_call, "TorchCallGrad": _torch_call}
