"""Cuts a lowered program into the stages of a pipeline. Start with `split_stages.py`."""
