"""Reads ONNX files into the IR, and writes trained weights back."""
