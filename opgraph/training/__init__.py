"""From a model to one training step: the loss, the backward pass and the optimizer's update.

Start with `step.py`.
"""
