"""Models that are given as `hf:NAME_OR_FOLDER`. Start with `model.py`."""
