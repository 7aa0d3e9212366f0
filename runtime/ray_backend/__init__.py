"""Devices as Ray actors. No other package imports Ray.

Start with `pool.py`. `connection.py` holds the connection, which `private.py` makes by starting a
private Ray and `joining.py` by joining a cluster.
"""
