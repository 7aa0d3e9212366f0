"""An exported program, made ready for import."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import fx
from torch.export import ExportedProgram

from opgraph.errors import Error, ModelError
from opgraph.frontends.torch.calls.sorted_experts import unsort_experts
from opgraph.frontends.torch.capture.fx_source import without_stack_traces
from opgraph.frontends.torch.capture.refusals import summary
from opgraph.frontends.torch.capture.regions import dissolve_regions
from opgraph.frontends.torch.capture.writes import (
    add_before,
    spell_out_gradients,
    work_on_copy,
    writes,
    written_placeholders,
)
from opgraph.frontends.torch.converters.recurrent_ops import with_recurrent_dropout
from opgraph.frontends.torch.lookup import is_effect, is_supported
from opgraph.frontends.torch.tensors import OwnedTensor
from opgraph.ir.graph import Guard, Value

_IS_PLAIN = "has_plain_gradients"


@dataclass(frozen=True)
class Exported:
    """A program from `torch.export`, and the names that its inputs, outputs and tensors get."""

    program: ExportedProgram
    inputs: tuple[Value, ...]
    """One for each tensor that the program takes from its caller, in order."""
    outputs: tuple[str | None, ...]
    """The name of each result, or None for one that is not wanted."""
    owned: Mapping[str, OwnedTensor]
    """The model's tensors, by their paths in the model."""
    guards: tuple[Guard, ...]
    prefix: str = ""
    """What the program puts before every path in the model."""
    finals: tuple[str | None, ...] | None = None
    """The program's last results are the final values of the model's tensors at these paths. If
    this is None, the program writes to the tensors themselves."""

    def path(self, target: str) -> str:
        return f"{target}.".removeprefix(self.prefix).removesuffix(".")

    def scope(self, node: fx.Node) -> str:
        """The path of the innermost module that was running."""
        stack = list((node.meta.get("nn_module_stack") or {}).values())
        return self.path(stack[-1][0]) if stack else ""

    def results(self) -> tuple[dict[str, fx.Node], dict[str, fx.Node]]:
        """The wanted outputs by name, and the new values of the model's tensors by path."""
        outputs: dict[str, fx.Node] = {}
        updates: dict[str, fx.Node] = {}
        names, finals = list(self.outputs), list(self.finals or ())
        specs = self.program.graph_signature.output_specs
        for spec, node in zip(specs, self.program.graph.output_node().args[0], strict=True):
            if spec.kind.name == "USER_OUTPUT":
                group, name = (outputs, names.pop(0)) if names else (updates, finals.pop(0))
                if name:
                    group[name] = node
            elif spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
                updates[self.path(spec.target)] = node
        return outputs, updates

    def needed(self) -> list[fx.Node]:
        """The nodes on which the results, the assertions and the backwards depend, in order."""
        live = {node for group in self.results() for node in group.values()}
        live.update(filter(is_effect, self.program.graph.nodes))
        for node in reversed(self.program.graph.nodes):
            if node in live:
                live.update(node.all_input_nodes)
        return [node for node in self.program.graph.nodes if node in live]

    def simplified(self) -> Exported:
        """The same, with no writes in place, and with PyTorch's own decomposition of every
        operator that has no converter. That takes as long as export, so it is done only if needed.
        """
        exported = self._with_plain_gradients()
        calls = (node for node in exported.needed() if node.op == "call_function")
        if all(is_supported(node.target) for node in calls) and not any(
            writes(node.target) or node.op == "get_attr" for node in self.program.graph.nodes
        ):
            return exported
        table = with_recurrent_dropout(torch.export.default_decompositions().materialize())
        try:
            with warnings.catch_warnings(action="ignore"), without_stack_traces():
                program = self.program.run_decompositions(
                    {op: rule for op, rule in table.items() if not is_supported(op)}
                )
        except Error:
            raise
        except Exception as error:
            raise ModelError(
                f"PyTorch cannot rewrite the model with simpler operators and without writes in "
                f"place: {summary(error)}. Write the model with operators that return new tensors."
            ) from error
        return replace(exported, program=program)

    def _with_plain_gradients(self) -> Exported:
        """Changes the program itself, the first time, so that it has no grad modes."""
        root, signature = self.program.graph_module, self.program.graph_signature
        placeholders = root.graph.find_nodes(op="placeholder")
        paths = {
            node: self.path(str(spec.target))
            for node, spec in zip(placeholders, signature.input_specs, strict=True)
            if spec.kind.name != "USER_INPUT"
        }
        if not root.meta.get(_IS_PLAIN):
            root.meta[_IS_PLAIN] = True
            trained = {
                n for n, path in paths.items() if getattr(self.owned.get(path), "trainable", 0)
            }
            with root._set_replace_hook(signature.get_replace_hook()):
                for module in dissolve_regions(root):
                    unsort_experts(module.graph)
                    spell_out_gradients(module.graph, set(placeholders) - trained)
                    module.recompile()
                for node in written_placeholders(root.graph):
                    self._spare(node, paths.get(node), node in trained)
            root.recompile()
        if not self.finals:
            return self
        last = root.graph.output_node().args[0][-len(self.finals) :]
        finals = (
            None
            if path is None or self.owned.get(paths.get(node, "")) is self.owned[path]
            else path
            for path, node in zip(self.finals, last, strict=True)
        )
        return replace(self, finals=tuple(finals))

    def _spare(self, placeholder: fx.Node, path: str | None, is_trained: bool) -> None:
        """Let the program write to a copy of an argument. Decomposition fails on a write to a
        trained parameter, and on one to a tensor with two names."""
        if path is not None and path not in self.owned:
            raise ModelError(
                "the model writes to a tensor that it keeps in a list, a dict, a closure or a "
                "global, so a graph would not change it. Register the tensor as a buffer."
            )
        if self.finals is not None:
            work_on_copy(placeholder)
        elif is_trained:
            copy, end = work_on_copy(placeholder), placeholder.graph.output_node()
            sides = (add_before(end, torch.ops.aten.detach.default, x) for x in (placeholder, copy))
            add_before(end, torch.ops.aten.copy_.default, *sides)
