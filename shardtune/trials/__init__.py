"""Runs trials: checks each plan on the devices, times it and records it.

Start with `loop.py`, which schedules the trials. `measure.py` runs one and gives a `TrialResult`
(`result.py`). `rows.py` turns that into a row of the results, `recording.py` stores the row, and
`learning.py` corrects the cost model and tells the sampler. `timing/` times a plan in spite of
noise. At the end `retiming.py` times the fastest plans again.
"""
