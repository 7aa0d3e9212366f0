"""Devices as Ray actors. No other package imports Ray.

Start with `pool.py`. `connection.py` starts the private Ray or joins a cluster.
"""
