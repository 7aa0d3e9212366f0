"""One device, which runs its part of a program with numpy kernels. It knows nothing of Ray.

Start with `device.py`, then `executor.py`.
"""
