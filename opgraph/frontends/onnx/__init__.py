"""Reads and writes ONNX files.

Start with `importer.py`. `converters/` has a file for each family of ONNX operators.
`support.py` refuses what they cannot read, and `roles.py` decides which tensors are parameters.
`file.py` opens a file, with `functions.py`, `tidying.py` and `sample.py`.
"""
