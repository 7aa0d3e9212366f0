"""Runs a stored plan on the user's data, and saves what it trained.

Start with `session.py`, which holds the running devices. `devices.py` starts them.
"""
