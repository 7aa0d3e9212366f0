"""What the operating system offers a device: cores, memory, and cleaning up after a kill.

Start with `host.py`.
"""
