"""Graph-to-graph rewrites, including the lowering of a plan to the devices' program."""
