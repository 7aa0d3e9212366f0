"""Runs a stored plan on the user's data, and saves what it trained.

Start with `devices.py`.
"""
