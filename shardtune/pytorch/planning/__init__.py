"""Makes a run in the training processes themselves, for `parallelize` without one. It needs no Ray.

Start with `here.py`. `ranks.py` presents the ranks as a pool of devices, so that the search's own
calibration measures them, and `racing.py` times the few best plans on them.
"""
