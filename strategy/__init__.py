"""Layouts, operator strategies, redistribution, costs, the solver and the Optuna study."""
