"""Devices, and how they run a program and talk to each other.

`execution` is one device, `collectives` and `transport` connect devices, `ray_backend` makes them
Ray actors, and `system` asks the operating system. Start with `group.py`, through which the rest of
shardtune uses devices.
"""
