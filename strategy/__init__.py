"""The ways to shard a graph, what each costs, and how the cheapest is found.

`layouts` describes one tensor or operator, `plan.py` a whole graph, `cost` predicts time and
memory, `space` lists a graph's plans, and `solver` picks among them. Start with
`layouts/layout.py`.
"""
