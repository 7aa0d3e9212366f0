"""`shardtune.parallelize`: a PyTorch module that trains under a plan, in the user's own loop.

Start with `build.py`, which makes the `ShardedModule` of `module.py`. `jobs.py` derives from the
plan what runs, `executor.py` runs it, and `world.py` keeps the ranks in agreement. All files but
`parallelize.py` import torch.
"""
