"""Devices, transports, collectives and the executor."""
