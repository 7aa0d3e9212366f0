"""Turns PyTorch models into graphs, through `torch.export`.

Start with `importer.py`, which walks an exported program. `tracing.py` exports a module with the
help of `forward/`, and `archive.py` reads a `.pt2` file. `converters/` has a file for each family
of ATen operators. `calls/` handles what the converters do not express, such as a backward of the
model's own, and `capture/` has what these folders share. `arguments.py` alone needs no torch.
"""
