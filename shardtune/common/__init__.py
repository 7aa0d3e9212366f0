"""Helpers that know nothing of sharding: users' files, units, the cache and the terminal."""
