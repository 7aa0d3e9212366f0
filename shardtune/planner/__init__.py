"""Decides which plan to try next. Nothing here runs on devices.

`study.py` asks Optuna for a trial, `samplers.py` turns its parameters into a request, `planner.py`
solves it, and `predict.py` compiles and prices the plan. Start with `planner.py`.
"""
