"""Vets the JSON of an exported program, parts of which PyTorch evaluates as Python."""

from __future__ import annotations

import ast
import re
from typing import Any

from torch.utils._pytree import tree_structure, treespec_dumps

from opgraph.errors import ModelError
from opgraph.serialize import Json

_NAME = re.compile(r"\w*", re.ASCII)
_PATH = re.compile(r"[\w.\- /:]*")
_OPERATOR = re.compile(
    r"torch\.ops\.(?!higher_order|_)\w+\.\w+\.[A-Za-z]\w*"
    r"|torch\.ops\.higher_order\.(wrap_with_(set_grad_enabled|autocast)|cond|while_loop|scan)"
    r"|_operator\.(getitem|add|sub|mul|neg|pos|floordiv|truediv|mod|pow|eq|ne|l[te]|g[te]|and_|or_)"
    r"|torch\._?sym_[a-z]+|math\.(floor|ceil|trunc)",
    re.ASCII,
)
_SIZE_FUNCTIONS = re.compile(
    "Symbol|Integer|Rational|Float|Add|Mul|Pow|PowByNatural|Min|Max|And|Or|Not|Equality|Unequality"
    "|(Strict)?(Less|Greater)Than|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|(Python)?Mod|FloatPow"
    "|ToFloat|(Floor|Ceil|Trunc|Round)ToInt"
)


def made_harmless(program: Json) -> Json:
    """A copy for the CPU, in which every text that becomes code is a name or arithmetic.

    Guards written as Python are dropped, and so are the classes of arguments and results, which
    loading would import. The program then takes and returns flat tuples.
    """
    program = _vetted(program)
    module = program["graph_module"]
    arguments, results = (
        tuple(range(sum(1 for spec in module["signature"][key] if spec.keys() & kinds)))
        for key, kinds in (
            ("input_specs", {"user_input", "constant_input"}),
            ("output_specs", {"user_output"}),
        )
    )
    signature = {
        "inputs": [],
        "outputs": [],
        "in_spec": treespec_dumps(tree_structure((arguments, {}))),
        "out_spec": treespec_dumps(tree_structure(results)),
    }
    module["module_call_graph"] = [{"fqn": "", "signature": signature}]
    return program | {"guards_code": []}


def _vetted(data: Any, key: str = "") -> Any:
    if isinstance(data, list):
        return [_vetted(each, key) for each in data]
    if isinstance(data, dict):
        if key == "metadata":
            return {name: data[name] for name in ("nn_module_stack",) if name in data}
        if key in ("device", "as_device"):
            return {"type": "cpu", "index": None}
        return {name: _vetted(each, name) for name, each in data.items()}
    if isinstance(data, str) and not _is_harmless(key, data):
        raise ModelError(
            f"its {key} {data[:80]!r} is not plain data. Loading it could run code, so it is not "
            "read. Give the module as file.py:function."
        )
    return data


def _is_harmless(key: str, text: str) -> bool:
    if key == "expr_str":
        return _is_arithmetic(ast.parse(text, mode="eval").body)
    if key in ("target", "as_operator"):
        return bool(_OPERATOR.fullmatch(text))
    if key in ("name", "as_name", "user_input_name"):
        return bool(_NAME.fullmatch(text))
    return not key.endswith("_name") or bool(_PATH.fullmatch(text))


def _is_arithmetic(node: ast.expr) -> bool:
    """Sizes are stored as sympy prints them, such as `Mul(Integer(2), Symbol('s0'))`."""
    match node:
        case ast.Constant(value):
            return isinstance(value, int | float)
        case ast.UnaryOp(ast.USub(), operand):
            return _is_arithmetic(operand)
        case ast.Name("true" | "false"):
            return True
        case ast.Call(ast.Name("Symbol" | "Float"), [ast.Constant(str(text))], options):
            plain = re.fullmatch(r"[\w.+-]+", text, re.ASCII)
            return bool(plain) and all(_is_arithmetic(option.value) for option in options)
        case ast.Call(ast.Name(function), operands, []):
            return bool(_SIZE_FUNCTIONS.fullmatch(function)) and all(map(_is_arithmetic, operands))
    return False
