"""What happens when a parallelized module is called.

`batches.py` joins the ranks' rows into one batch. `captures.py` finds or makes the module's graph
for that call, `decisions.py` gives the graph a plan, and `checking.py` compares the result with the
module's own code. `step.py` then runs the job as one node of PyTorch's autograd.
"""
