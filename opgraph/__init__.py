"""The graph IR, its operators, ONNX import, autodiff and the unsharded evaluator."""
