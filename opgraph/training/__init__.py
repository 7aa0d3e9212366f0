"""From a model to one training step: the loss, the backward pass and the optimizer's update.

Start with `step.py`. `selection.py` chooses the weights to train, and `divergence.py` finds the
origin of a loss that is not finite.
"""
