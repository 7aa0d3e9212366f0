"""What makes an export mean the same as the module, or refuses the module with the cause.

`tracing.py` uses all of these. `writes.py` and `regions.py` rewrite an exported program, and the
others act while `forward` runs.
"""
