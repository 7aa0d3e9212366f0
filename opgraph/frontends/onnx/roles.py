"""Decides which float tensors of a file are parameters. ONNX itself does not mark them.

PyTorch's default exporter leaves a record, which this module reads. For tensors that no record
covers, `guessing.py` has rules.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from opgraph.frontends.onnx.converters.node import metadata
from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.guessing import Guesser
from opgraph.ir.roles import Form, Role, is_transposed_copy

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"

# The exporter names a value after the PyTorch operator that made it, or else `val_N`.
_TRANSPOSE = re.compile(r"(val|t|transpose|permute|numpy_t)(_\d+)?")
_REARRANGEMENT = re.compile(
    r"(val|t|transpose|permute|numpy_t|view|_unsafe_view|reshape|flatten|unflatten|squeeze|"
    r"unsqueeze|slice|select|split|chunk|getitem|clone|alias|contiguous|_to_copy|to|expand)(_\d+)?"
)
_REPETITION = re.compile(r"(expand|repeat|embedding)(_\d+)?")


def find_roles(file: OnnxFile) -> dict[str, Role]:
    """The role of every float tensor that a gradient can reach and that may be a parameter."""
    guesser, record = Guesser(file), _Record(file)
    roles = {}
    for name in guesser.candidates:
        if role := record.role(name, guesser):
            roles[name] = role
        elif not record.is_complete:
            role = guesser.role(name)
            # Beside a record, a lone number that no rule takes for a parameter is not worth naming.
            if role.trained or not (record.targets and guesser.size(name) == 1):
                roles[name] = role
        elif guesser.size(name) > 1:
            roles[name] = Role(trained=False)
    absent = {name: Role(False, parameter=name, form="absent") for name in record.absent}
    return _with_copies(file, roles) | absent


class _Record:
    """What PyTorch's exporter noted: the model's parameters and buffers, by name, and for each
    tensor that it computed ahead of time ("folded"), the values that went into it."""

    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        signature = metadata(file.graph, _SIGNATURE)
        entries = re.findall(r"^\S+: ([A-Z_]+) target='(.*?)'", signature, re.MULTILINE)
        self.targets = {name for _, name in entries}
        self._parameters = {name: None for kind, name in entries if kind == "PARAMETER"}
        stored = file.tensors
        self._folded_from = {
            info.name: names
            for info in file.graph.value_info
            if signature and info.name in stored and (names := _names(metadata(info, _FOLDED_FROM)))
        }
        held = {*stored, *(name for names in self._folded_from.values() for name in names)}
        self.absent = [name for name in self._parameters if name not in held]
        self.is_complete = bool(signature.count("# inputs")) and not self.absent
        """Every parameter is accounted for, so a tensor without a record is none."""

    def role(self, name: str, guesser: Guesser) -> Role | None:
        if name in self._parameters:
            return Role(trained=True, parameter=name)
        sources = self._folded_from.get(name, [])
        if parameters := [each for each in sources if each in self._parameters]:
            form = _form(name, sources, parameters, guesser)
            repeats = any(map(_REPETITION.fullmatch, [name, *sources]))
            repeated = _repeated_axes(self._file.values(name)) if repeats else ()
            if repeats and not repeated:
                form = "computed"
            return Role(trained=True, parameter=parameters[0], form=form, repeated=repeated)
        if name in self.targets or (sources and guesser.size(name) > 1):
            return Role(trained=False)
        return None


def _names(text: str) -> list[str]:
    try:
        return [str(name) for name in ast.literal_eval(text)] if text else []
    except (ValueError, SyntaxError, TypeError):
        return []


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
