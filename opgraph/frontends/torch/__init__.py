"""Turns PyTorch models into graphs, through `torch.export`.

Start with `importer.py`, which walks an exported program. `tracing.py` exports a module, and
`archive.py` reads a `.pt2` file. Each `*_ops.py` holds the converters of one family of ATen
operators, and `converters.py` joins them. `arguments.py` is the one file that needs no torch.
"""
