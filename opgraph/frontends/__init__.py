"""Where models come from: ONNX files in `onnx`, PyTorch in `torch`, and `builtin.py`.

Importers share `constant_folding.py`, which does shape arithmetic while a graph is built.
"""

from collections.abc import Callable
from typing import Any

ADDED_CONVERTERS: dict[str, Callable[..., Any]] = {}
"""Users' own, by ONNX or ATen operator. They come first, so that a plugin keeps working when its
operator is built in."""
