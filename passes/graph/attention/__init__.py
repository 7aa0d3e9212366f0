"""The parts of the `fuse-attention` pass, which is in `../fuse_attention.py`.

`pattern.py` finds attention that is written out, `masks.py` works out what its masks hide, with the
help of `positions.py` and `conditions.py`, and `views.py` rebuilds operands without the broadcasts
and scales that the operator does not need. Start with `pattern.py`.
"""
