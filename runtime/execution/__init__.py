"""One device, which runs its part of a program with numpy kernels. It knows nothing of Ray.

Start with `protocol.py`, which says what a device does. Then read `device.py` and `executor.py`.
"""
