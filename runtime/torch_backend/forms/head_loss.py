"""The form of HeadLoss: a loop over slices of the rows, which runs when the graph does.

Only a CPU leaves out the rows whose label is ignored. To count them on a GPU, the host would have
to wait for it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opgraph.ops.cross_entropy import IGNORED
from opgraph.ops.head_loss import slicing
from runtime.torch_backend.forms.losses import checked_labels
from runtime.torch_backend.forms.site import Form, Operand, Site, in_step
from runtime.torch_backend.groups import all_reduce


def _slices(labels: Tensor, most: int) -> Sequence[Tensor]:
    """The numbers of the rows in each slice."""
    if labels.device.type == "cpu":
        rows = (labels[:, 0] != IGNORED).nonzero()[:, 0]
    else:
        rows = torch.arange(len(labels), device=labels.device)
    return rows.tensor_split(slicing(len(rows), most)[0]) if len(rows) else ()


def _add_product(total: Tensor | None, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return torch.mm(a, b).to(dtype)
    return total.addmm_(a, b) if a.dtype == dtype else total.add_(torch.mm(a, b))


@torch.compiler.disable
def head_loss(
    given: Mapping[str, Tensor], attrs: Mapping[str, Any], ranks: Sequence[int]
) -> list[Tensor]:
    """`ranks` split the classes."""
    x, w, classes, labels = (given[name] for name in ("x", "w", "classes", "labels"))
    size, scale, cap, wanted = (attrs[name] for name in ("size", "scale", "cap", "gradients"))
    matrix, wide = w.T if attrs["transposed"] else w, torch.promote_types(x.dtype, torch.float32)
    columns = torch.full((size,), -1, device=x.device)
    columns.index_copy_(0, classes.long(), torch.arange(len(classes), device=x.device))
    columns, is_ignored = columns[labels.long().clamp(0, size - 1)], labels == IGNORED
    is_here, columns = (columns >= 0) & ~is_ignored, columns.clamp_min(0)
    totals, margins = x.new_ones(labels.shape, dtype=wide), x.new_zeros(labels.shape, dtype=wide)
    found = {
        name: given[name].new_zeros(given[name].shape, dtype=wide) for name in wanted if name != "w"
    }
    slices = _slices(labels, attrs["slice_rows"])
    buffer = x.new_empty(max(map(len, slices), default=0), len(classes))
    for rows in slices:
        part, column, here = x[rows], columns[rows], is_here[rows]
        logits = torch.mm(part, matrix, out=buffer[: len(rows)])
        z = logits.to(wide)
        if "bias" in given:
            z += given["bias"]
        if scale != 1:
            z *= scale
        if cap is not None:
            slope = z.tanh_().square().neg_().add_(1)
            z *= cap
        z -= all_reduce(z.amax(1, keepdim=True), "max", ranks)
        margins[rows] = torch.where(here, -z.gather(1, column), 0)
        totals[rows] = total = z.exp_().sum(1, keepdim=True)
        if not wanted:
            continue
        total = all_reduce(total, "sum", ranks)
        z.scatter_add_(1, column, torch.where(here, -total, 0))
        if cap is not None:
            z *= slope
        factor = given["g"][rows] / total * (scale * (cap or 1))
        torch.mul(z, factor.masked_fill_(is_ignored[rows], 0), out=logits)
        del z
        if "x" in wanted:
            found["x"][rows] = torch.mm(logits, matrix.T).to(wide)
        if "w" in wanted:
            pair = (logits.T, part) if attrs["transposed"] else (part.T, logits)
            found["w"] = _add_product(found.get("w"), *pair, wide)
        if "bias" in wanted:
            found["bias"] += logits.sum(0, dtype=wide)
    if "w" in wanted and not slices:
        found["w"] = w.new_zeros(w.shape, dtype=wide)
    return [totals, margins, *(found[name] for name in wanted)]


def _head_loss(site: Site, *inputs: Operand, **attrs: Any) -> list[Operand]:
    given = dict(zip(("x", "w", "classes", "labels", *attrs["operands"]), inputs, strict=True))
    checked_labels(site, given["labels"], attrs["size"])
    results = in_step(head_loss, given, attrs, site.ranks_along(attrs["axes"]))
    return [results[index] for index in range(len(site.shapes))]


FORMS: dict[str, Form] = {"HeadLoss": _head_loss}
