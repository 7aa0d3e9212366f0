"""Decides which plans are worth trying. Nothing here runs on devices or writes a file.

`ranking.py` is the pure function from a model, a cluster and bounds to ranked plans; start there.
It searches the recipes (`recipe_search.py`) by arithmetic on a `table.py` of what each block of the
model costs. `study.py` lets Optuna go on from those plans, with the parameters of `samplers.py`.
"""
