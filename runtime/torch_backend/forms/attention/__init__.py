"""The forms of attention and its gradient. Start with `fused.py`, which chooses among them."""

from runtime.torch_backend.forms.attention.fused import FORMS

__all__ = ["FORMS"]
