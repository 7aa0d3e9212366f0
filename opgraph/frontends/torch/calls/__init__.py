"""What a model may do that the converters do not express. `../dispatch.py` chooses among these.

- `fallback.py` leaves an operator to PyTorch, and `splitting.py` finds how that call may be split.
- `complex_numbers.py` computes with pairs of real tensors.
- `selections.py` handles `x[mask]`, and `scalars.py` handles `item()` and assertions.
- `raising.py` turns a branch that only raises into an assertion.
- `losses.py` traces the losses that export cannot.
- `backwards.py` traces the backward of an autograd Function and the hooks on gradients.
- `markers.py` has the operators with which tracing tells the importer of these things.
"""
