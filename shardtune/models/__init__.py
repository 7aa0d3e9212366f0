"""What a search works on: the user's model, and sample data for it.

Start with `workload.py`. `model_kinds.py` opens each kind of MODEL argument. `stored_weights.py`
matches a module with files of weights. `graph_differences.py` compares a stored step with today's.
"""
