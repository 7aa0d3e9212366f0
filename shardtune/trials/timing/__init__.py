"""Times plans in spite of noise. Start with `steps.py`."""
