"""Refuses to train a file whose training would not be that of the model that it was exported from.

`restoring.py` has by then undone what the exporter's record allows. What is left are parameters
that were removed, computed or merged, and state that the file would not update.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

import numpy as np
import onnx

from opgraph.errors import ModelError
from opgraph.frontends.onnx.converters.norm_ops import is_training, running_statistics
from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.nesting import all_nodes
from opgraph.frontends.onnx.record import (
    call_of,
    calls_in,
    has_absorbed_a_layer,
    scope_of,
    was_training,
)
from opgraph.frontends.onnx.restoring import UNNAMED, detached_operands
from opgraph.ir.roles import Roles
from opgraph.names import matching, some_of

_UNOPTIMIZED = "Export the model again with optimize=False"
_UNFOLDED = (
    "Export the model again with torch.onnx.export(..., dynamo=True, optimize=False), which keeps "
    "every parameter"
)


def check_trainable(
    file: OnnxFile,
    roles: Roles,
    trained: Collection[str],
    freeze: Sequence[str],
    unfreeze: Sequence[str],
) -> None:
    """`trained` are the file's tensors that a step updates, under these options."""
    faults = _Faults(file, roles, trained, freeze, unfreeze)
    found = [*faults.of_statistics(), *(faults.recorded if file.record.exists else faults.likely)()]
    if found:
        lines = "".join(f"\n  - {fault}" for fault in found)
        raise ModelError(
            f"training '{file.path}' would not train the model that it came from:{lines}"
        )


class _Faults:
    def __init__(
        self,
        file: OnnxFile,
        roles: Roles,
        trained: Collection[str],
        freeze: Sequence[str],
        unfreeze: Sequence[str],
    ) -> None:
        self._file, self._roles, self._trained = file, roles, sorted(trained)
        self._freeze, self._unfreeze = freeze, unfreeze
        self._nodes = list(all_nodes(file.graph.node))
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self._nodes:
            for name in node.input if node.op_type not in ("Shape", "Size") else ():
                self._readers[name].append(node)

    def of_statistics(self) -> Iterator[str]:
        folded = [scope_of(n) for n in self._nodes if has_absorbed_a_layer(n) and was_training(n)]
        if folded:
            yield (
                f"The exporter folded {some_of(folded)} into the layer before, as if the batch "
                f"norm were in eval mode. {_UNOPTIMIZED}."
            )
        layers = [node for node in self._nodes if is_training(node, as_in_source=True)]
        updated = running_statistics(self._file.graph, as_in_source=True)
        fed = {value.name for value in self._file.inputs}
        own = [name for node in layers for name in node.input[3:5]]
        changed = [] if folded else self._file.record.changed
        stale = [
            name
            for name in dict.fromkeys([*own, *changed])
            if name not in updated and name not in fed and not name.endswith("num_batches_tracked")
        ]
        if stale:
            yield (
                f"The running statistics {some_of(stale)} would not be updated: the file leaves "
                "their update out, or several layers share them. Export the model in eval mode, "
                "or search the PyTorch module itself."
            )

    def recorded(self) -> Iterator[str]:
        roles, record = self._roles, self._file.record
        lost = [name for name in record.lost if not self._is_frozen(name)]
        if lost:
            yield (
                f"The file has no tensor for {some_of(lost)}, which the exporter merged or "
                f"removed. {_UNOPTIMIZED}. If they are tied, unused or not to be trained, "
                "--freeze them."
            )
        calls = calls_in(self._file.graph).items()
        unclear = [call.name for call, x in calls if detached_operands(record, call, x) is None]
        if unclear:
            yield (
                f"The exporter removed a `detach` before {some_of(unclear)}, so gradients would "
                f"flow where they should not. {_UNOPTIMIZED}."
            )
        changing = {roles[name].parameter for name in self._trained if name in roles}
        computed = {
            role.parameter
            for role in roles.values()
            if role.form == "computed" and role.parameter in changing
        }
        if computed:
            yield (
                f"The file holds values computed from {some_of(sorted(computed))} in place of "
                f"those parameters. {_UNOPTIMIZED}, or --freeze them."
            )
        shared = [
            roles[name].parameter or name
            for name in self._trained
            if self._may_be_shared(name) and (record.lost or self._is_uniform(name))
        ]
        if shared:
            yield (
                f"The exporter may have merged {some_of(shared)} with other tensors of the same "
                f"values. {_UNOPTIMIZED}, or --freeze them."
            )

    def likely(self) -> Iterator[str]:
        """Without a record these are only likely, so the user may vouch for the file."""
        guessed = [name for name in self._trained if name in self._file.tensors]
        findings = {
            "hold one value throughout and have several readers, so the exporter has probably "
            "merged equal tensors": [
                name for name in guessed if len(self._readers[name]) > 1 and self._is_uniform(name)
            ],
            "hold the same values, so the exporter has probably stored a tied weight twice": list(
                self._twins()
            ),
            "are read by several layers, which may be tied, or may only be equal": [
                name for name in guessed if self._is_copied_unnamed(name)
            ],
            "were computed by the exporter, as when it folds a batch norm into a convolution": [
                name for name in guessed if self._is_computed_unnamed(name)
            ],
        }
        doubtful = {name for names in findings.values() for name in names}
        vouched = set()
        for pattern in self._unfreeze:
            matches = matching(list(self._roles), pattern)
            if doubtful.issuperset(matches):
                vouched.update(matches)
        for finding, names in findings.items():
            open_names = [name for name in dict.fromkeys(names) if name not in vouched]
            if open_names:
                yield (
                    f"{some_of(open_names)} {finding}. {_UNFOLDED}, or --freeze them. If they are "
                    "the model's own parameters, say so by naming just them in --unfreeze."
                )

    def _is_frozen(self, name: str) -> bool:
        def is_among(patterns: Sequence[str]) -> bool:
            return any(matching([name], pattern) for pattern in patterns)

        return is_among(self._freeze) and not is_among(self._unfreeze)

    def _is_uniform(self, name: str) -> bool:
        values = self._file.values(name)
        return bool(values.flat[0] == values.flat[-1] and values.min() == values.max())

    def _may_be_shared(self, name: str) -> bool:
        """Whether one of several readers was not called with the tensor's parameter."""
        record = self._file.record
        own = {name, *record.folded_from.get(name, ())}

        def is_meant(node: onnx.NodeProto) -> bool:
            call = call_of(node)
            operands = call.operands if call else ()
            return not own.isdisjoint(record.targets.get(each, each) for each in operands)

        readers = self._readers[name]
        return len(readers) > 1 and not all(map(is_meant, readers))

    def _is_unnamed(self, name: str) -> bool:
        return self._file.is_from_pytorch and bool(UNNAMED.fullmatch(name))

    def _final_readers(self, name: str) -> Iterator[onnx.NodeProto]:
        for node in self._readers[name]:
            yield from self._final_readers(node.output[0]) if node.op_type == "Identity" else [node]

    def _is_copied_unnamed(self, name: str) -> bool:
        """The second call of a module has the scope of the first, with a number after it."""
        modules = {re.sub(r"_\d+(?![^.])", "", scope_of(n)) for n in self._final_readers(name)}
        return self._is_unnamed(name) and len(modules) > 1

    def _is_computed_unnamed(self, name: str) -> bool:
        """The exporter only transposes a Linear's weight, and only reshapes a group norm's."""
        if not self._is_unnamed(name):
            return False
        norms = {scope_of(n) for n in self._nodes if n.op_type == "InstanceNormalization"} - {""}
        readers = self._final_readers(name)
        return not all(node.op_type == "MatMul" or scope_of(node) in norms for node in readers)

    def _twins(self) -> Iterator[str]:
        """Matrices that are equal, or equal once one is transposed, and of which one is trained."""
        alike: dict[tuple[float, ...], list[str]] = defaultdict(list)
        for name, role in self._roles.items():
            if role.trained and len(self._file.tensors[name].dims) == 2:
                values = self._file.values(name)
                alike[*sorted(values.shape), float(values[0, 0]), float(values[-1, -1])].append(
                    name
                )
        for pair in (pair for group in alike.values() for pair in combinations(group, 2)):
            # PyTorch stores a tied parameter under one name, so two names are two parameters.
            are_apart = self._file.is_from_pytorch and all(name.endswith("weight") for name in pair)
            if are_apart or not any(name in self._trained for name in pair):
                continue
            a, b = map(self._file.values, pair)
            if (np.array_equal(a, b) or np.array_equal(a, b.T)) and not self._is_uniform(pair[0]):
                yield from pair
