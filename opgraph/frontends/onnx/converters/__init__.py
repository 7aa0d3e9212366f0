"""The converters of ONNX operators, one family in each file. `node.py` is what each is given."""
