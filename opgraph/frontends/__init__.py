"""Where models come from: ONNX files in `onnx`, and the built-in models in `builtin.py`.

Importers share `folding.py`, which does shape arithmetic while a graph is built.
"""
