"""The converters of ATen operators, one family in each file. `call.py` is what each is given."""
