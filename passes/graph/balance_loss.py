"""Settles over what a balance loss takes its shares. `opgraph/ops/balance.py` says why."""

from __future__ import annotations

from opgraph.build.rewrite import Replacement, Rewriter, rewrite
from opgraph.ir.graph import Graph, Node
from opgraph.ops.balance import PICK_SHARES, of_batch, of_each_row


def has_balance_loss(model: Graph) -> bool:
    return any(node.op is PICK_SHARES for node in model.nodes)


def balance_loss(model: Graph, has_micro_batches: bool) -> Graph:
    def settled(b: Rewriter, node: Node) -> Replacement:
        shares = of_each_row if has_micro_batches else of_batch
        return shares(*b.tensors(node.inputs)) if node.op is PICK_SHARES else None

    return rewrite(model, settled) if has_balance_loss(model) else model
