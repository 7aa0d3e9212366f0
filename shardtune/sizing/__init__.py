"""`shardtune plan`: how many GPUs, which, how long and at what cost. Start at `table.py`.

It makes a predicted run for each cluster and for each given recipe, and puts them in one table.
"""
