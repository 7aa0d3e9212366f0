"""Reads and writes ONNX files.

Start with `importer.py`. Each `*_ops.py` holds the converters of one family of ONNX operators.
"""
