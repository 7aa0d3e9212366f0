"""An exported program, made ready for import."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import fx
from torch.export import ExportedProgram

from opgraph.frontends.torch.converters.recurrent_ops import with_recurrent_dropout
from opgraph.frontends.torch.lookup import is_supported, writes
from opgraph.frontends.torch.tensors import Held
from opgraph.ir.graph import Guard, Value


@dataclass(frozen=True)
class Exported:
    """A program from `torch.export`, and the names that its inputs, outputs and tensors get."""

    program: ExportedProgram
    inputs: tuple[Value, ...]
    """One for each tensor that the program takes from its caller, in order."""
    outputs: tuple[str | None, ...]
    """The name of each result, or None for one that is not wanted."""
    held: Mapping[str, Held]
    """The model's tensors, by their paths in the model."""
    guards: tuple[Guard, ...]
    prefix: str = ""
    """What the program puts before every path in the model."""

    def path(self, target: str) -> str:
        return f"{target}.".removeprefix(self.prefix).removesuffix(".")

    def scope(self, node: fx.Node) -> str:
        """The path of the innermost module that was running."""
        stack = list((node.meta.get("nn_module_stack") or {}).values())
        return self.path(stack[-1][0]) if stack else ""

    def results(self) -> tuple[dict[str, fx.Node], dict[str, fx.Node]]:
        """The wanted outputs by name, and the new values of the model's tensors by path."""
        outputs, updates, names = {}, {}, iter(self.outputs)
        specs = self.program.graph_signature.output_specs
        for spec, node in zip(specs, self.program.graph.output_node().args[0], strict=True):
            if spec.kind.name == "USER_OUTPUT":
                if name := next(names):
                    outputs[name] = node
            elif spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
                updates[self.path(spec.target)] = node
        return outputs, updates

    def needed(self) -> list[fx.Node]:
        """The nodes on which the results depend, in order. Assertions are not among them."""
        live = {node for group in self.results() for node in group.values()}
        for node in reversed(self.program.graph.nodes):
            if node in live:
                live.update(node.all_input_nodes)
        return [node for node in self.program.graph.nodes if node in live]

    def simplified(self) -> Exported:
        """The same, with no writes in place, and with PyTorch's own decomposition of every
        operator that has no converter. That takes as long as export, so it is done only if needed.
        """
        calls = (node for node in self.needed() if node.op == "call_function")
        if all(is_supported(node.target) for node in calls) and not any(
            writes(node.target) or node.op == "get_attr" for node in self.program.graph.nodes
        ):
            return self
        _detach_where_gradients_are_off(self.program.graph_module)
        table = with_recurrent_dropout(torch.export.default_decompositions().materialize())
        with warnings.catch_warnings(action="ignore"):
            program = self.program.run_decompositions(
                {op: rule for op, rule in table.items() if not is_supported(op)}
            )
        return replace(self, program=program)


def _detach_where_gradients_are_off(root: fx.GraphModule) -> None:
    """Decomposing dissolves a `no_grad` region, so detach all that enters one beforehand."""
    for module in root.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        graph = module.graph
        for node in list(graph.nodes):
            if (
                node.target is torch.ops.higher_order.wrap_with_set_grad_enabled
                and not node.args[0]
            ):
                for operand in node.all_input_nodes:
                    if isinstance(operand.meta.get("val"), torch.Tensor):
                        with graph.inserting_before(node):
                            detached = graph.call_function(
                                torch.ops.aten.detach.default, (operand,)
                            )
                        detached.meta = {**node.meta, "val": operand.meta["val"]}
                        node.replace_input_with(operand, detached)
        module.recompile()
