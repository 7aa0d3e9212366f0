"""Decides which float tensors of a file are parameters. ONNX itself does not mark them.

PyTorch's default exporter leaves a record, which `record.py` reads. For a file without one,
`guessing.py` has rules.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.guessing import Guesser
from opgraph.frontends.onnx.nesting import all_nodes
from opgraph.frontends.onnx.record import has_absorbed_a_layer
from opgraph.ir.roles import Form, Role, is_transposed_copy

# The exporter names a value after the PyTorch operator that made it, or else `val_N`.
_TRANSPOSE = re.compile(r"(val|t|transpose|permute|numpy_t)(_\d+)?")
_REARRANGEMENT = re.compile(
    r"(val|t|transpose|permute|numpy_t|view|_unsafe_view|reshape|flatten|unflatten|squeeze|"
    r"unsqueeze|slice|select|split|chunk|getitem|clone|alias|contiguous|_to_copy|to|expand)(_\d+)?"
)
_REPETITION = re.compile(r"(expand|repeat|embedding)(_\d+)?")


def find_roles(file: OnnxFile) -> dict[str, Role]:
    """The role of every float tensor that a gradient can reach and that may be a parameter."""
    guesser, record = Guesser(file), file.record
    if not record.exists:
        return {name: guesser.role(name) for name in guesser.candidates}
    nodes = filter(has_absorbed_a_layer, all_nodes(file.graph.node))
    absorbed = {name for node in nodes for name in node.input}
    roles = {}
    for name in guesser.candidates:
        role = _recorded_role(file, name, guesser)
        # A lone number that the module does not name is not worth listing.
        if role.trained or record.holders(name) or guesser.size(name) > 1:
            roles[name] = replace(role, form="computed") if name in absorbed else role
    absent = {name: Role(False, parameter=name, form="absent") for name in record.lost}
    return _with_copies(file, roles) | absent


def _recorded_role(file: OnnxFile, name: str, guesser: Guesser) -> Role:
    record = file.record
    if name in record.parameters:
        return Role(trained=True, parameter=name)
    sources = record.folded_from.get(name, [])
    parameters = [each for each in sources if each in record.parameters]
    if not parameters:
        return Role(trained=False)
    form = _form(name, sources, parameters, guesser)
    repeats = any(map(_REPETITION.fullmatch, [name, *sources]))
    repeated = _repeated_axes(file.values(name)) if repeats else ()
    if repeats and not repeated:
        form = "computed"
    return Role(trained=True, parameter=parameters[0], form=form, repeated=repeated)


def _form(name: str, sources: list[str], parameters: Collection[str], guesser: Guesser) -> Form:
    steps = [name, *(each for each in sources if each not in parameters)]
    if len(parameters) > 1 or not all(map(_REARRANGEMENT.fullmatch, steps)):
        return "computed"
    transposed = (
        len(sources) == 1 and _TRANSPOSE.fullmatch(name) and guesser.is_matrix_operand(name)
    )
    return "transposed" if transposed else "rearranged"


def _repeated_axes(values: np.ndarray) -> tuple[int, ...]:
    """None if all values are equal, since the parameter's own axes then look repeated too."""
    if values.min() == values.max():
        return ()
    long = (axis for axis, size in enumerate(values.shape) if size > 1)
    return tuple(axis for axis in long if (values == values.take([0], axis)).all())


def _with_copies(file: OnnxFile, roles: dict[str, Role]) -> dict[str, Role]:
    """Find parameters that are stored twice, as a small tied embedding is: once as the table, and
    once transposed for the output layer. Left apart, the two would be trained apart."""
    originals: dict[str, str] = {}
    for name in sorted(roles, key=lambda name: roles[name].form != "same"):
        role = roles[name]
        if not role.parameter or role.form == "computed":
            continue
        original = originals.setdefault(role.parameter, name)
        if original == name:
            continue
        roles[name] = replace(role, copy_of=original)
        values = file.values(original)
        values = values.T if is_transposed_copy(roles, name) else values
        if not np.array_equal(values.ravel(), file.values(name).ravel()):
            # Slices of a parameter can stand for it, but not beside the whole of it.
            overlaps = roles[original].form != "rearranged"
            roles[name] = replace(role, form="computed") if overlaps else role
    return roles
