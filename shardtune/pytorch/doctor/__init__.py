"""`shardtune doctor`: tests the machine that it is on. It needs no Ray and no network.

Start with `launch.py`, which starts a process for each device. `examination.py` is what they do
together, with the model in `model.py`. `kernels.py` tests the kernels that only a GPU has.
"""
