"""How bytes get from one device to another.

Start with `link.py`, which defines the `Link` protocol that a new transport implements.
"""
