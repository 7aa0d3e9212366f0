"""How bytes get from one device to another.

Start with `link.py`, which defines the `Link` protocol that a new transport implements.
`shared_memory.py` serves the devices of one host, and `tcp.py` those of different hosts.
"""
