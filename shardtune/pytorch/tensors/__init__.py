"""Tensors that have their global shape, and of which each rank holds a part.

`sharded.py` has the class and `rules.py` what each of PyTorch's operators does with it. `moving.py`
turns one placement into another, and `parameters.py` puts such tensors into a module.
"""
