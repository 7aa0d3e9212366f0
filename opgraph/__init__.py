"""The graph IR and everything that needs no devices: operators, importers and autodiff.

`ir` defines graphs, `ops` the operators, `build` makes and rewrites graphs, `training` turns a
model into a training step, and `frontends` reads models. `evaluate.py` runs a graph unsharded, and
`memory_plan.py` decides where its values live. Start with `ir/graph.py`.
"""
