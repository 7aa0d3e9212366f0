"""Search for the fastest way to shard a neural network."""
