"""Adds a user's operators, converters and passes. docs/reference/plugins.md describes them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from opgraph.errors import OptionError
from opgraph.frontends import ADDED_CONVERTERS
from opgraph.ops import ADDED_OPERATORS
from opgraph.ops.user import user_operator
from passes.program.user_pass import ADDED_PASSES
from shardtune.common.plugin_code import ADDED_CODE


def _check_name(name: str) -> None:
    """No built-in name has a dot, so a later release cannot take one that a plugin uses."""
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+(\.[\w-]+)+", name)):
        raise OptionError(f"{name!r} needs a prefix of your own and a dot, as in 'acme.Name'.")


def _check_function(what: str, function: object) -> None:
    if not callable(function):
        raise OptionError(f"{what} must be a function, not {type(function).__name__}.")


def add_operator(
    name: str,
    kernel: Callable[..., Any],
    rule: str,
    *,
    whole: str = "",
    gradient: Callable[..., Any] | None = None,
) -> None:
    """Add an operator that `kernel(*arrays, **attributes)` computes, on wholes and shards alike.

    `rule`, in einsum notation, gives the result's shape and the ways to split the work: along any
    letter but those in `whole`. Along one that the result lacks, the shards' results are summed.
    `gradient(g, y, *inputs, **attributes)` builds a gradient, or None, for each input.
    """
    _check_name(name)
    _check_function(f"the kernel of {name}", kernel)
    if gradient is not None:
        _check_function(f"the gradient of {name}", gradient)
    ADDED_OPERATORS[name] = user_operator(name, kernel, str(rule), whole, gradient)
    ADDED_CODE["operator", name] = kernel, rule, whole, gradient


def add_converter(onnx_op: str, convert: Callable[..., Any]) -> None:
    """Import each use of an operator as the tensors that `convert(*inputs, **attributes)` builds.

    It is an ONNX operator, such as `Mish` or `com.microsoft.FastGelu`, or one of PyTorch's, such
    as `aten.atan.default`.
    """
    _check_function(f"the converter of {onnx_op}", convert)
    ADDED_CONVERTERS[onnx_op] = convert
    ADDED_CODE["converter", onnx_op] = convert


def add_pass(name: str, rewrite: Callable[..., Any]) -> None:
    """Add an optional pass. `rewrite(node)` sees each node of the program that devices run, and
    gives the tensors that replace its results, or None to keep it."""
    _check_name(name)
    _check_function(f"the pass {name}", rewrite)
    ADDED_PASSES[name] = rewrite
    ADDED_CODE["pass", name] = rewrite
