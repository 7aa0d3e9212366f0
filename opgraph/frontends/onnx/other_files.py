"""Recognises what people give in place of an ONNX model, so that the error can say what it is."""

from __future__ import annotations

import re
from pathlib import Path

from opgraph.errors import ModelError
from opgraph.names import some_of

_LFS_POINTER = b"version https://git-lfs"
_EXPORT = "Give hf:FOLDER, a file.py:function that returns the module, or an ONNX export."
_FORMATS = {
    rb"(?s).{4}\0{4}\s*\{": f"a safetensors file, which holds weights but no graph. {_EXPORT}",
    rb"PK\x03\x04|\x80[\x02-\x05]": (
        "a zip archive or a pickle, as torch.save writes them (.pt, .pth, .bin). Loading one can "
        f"run code, so it is not read. {_EXPORT}"
    ),
    rb"GGUF": f"a GGUF file, which holds weights but no graph. {_EXPORT}",
    rb"\x89HDF": "an HDF5 file, as Keras writes them. Convert the model to ONNX.",
    rb"(?i)\s*<(!doctype|html)": "a web page. Download the file itself, not the page about it.",
}
"""What a file is, by a pattern for its first bytes. None of them can start an ONNX model."""


def refuse_other_file(path: Path) -> None:
    """Raise ModelError if `path` is a folder or a file of another known format."""
    if path.is_dir():
        models = sorted(str(each) for each in path.glob("*.onnx"))
        advice = f"Give one of {some_of(models, 3)}." if models else "It holds no .onnx file."
        raise ModelError(f"'{path}' is a folder, not a model file. {advice}")
    refuse_lfs_pointer(path)
    start = _start(path)
    for pattern, description in _FORMATS.items():
        if re.match(pattern, start):
            raise ModelError(f"'{path}' is not an ONNX model. It is {description}")


def refuse_lfs_pointer(path: Path) -> None:
    if _start(path).startswith(_LFS_POINTER):
        raise ModelError(
            f"'{path}' is a Git LFS pointer: the file itself was never downloaded. "
            "Run `git lfs pull` in its repository."
        )


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}.") from error
