"""The graph IR and everything that needs no devices: operators, importers and autodiff.

`ir` defines graphs, `ops` the operators, `build` makes and rewrites graphs, `training` turns a
model into a training step, and `frontends` reads models. `evaluation` runs a graph unsharded, and
`structure` finds its layers and the lifetimes of its values. Start with `ir/graph.py`.
"""
