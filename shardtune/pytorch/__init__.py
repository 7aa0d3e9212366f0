"""`shardtune.parallelize`: the user's own PyTorch module, sharded in place, in the user's own loop.

Start with `build.py`. It turns the parameters into the sharded tensors of `tensors/`, and gives the
module the methods of `module.py`. `engine.py` then serves each call with the parts in `steps/`, and
`world.py` keeps the ranks in agreement. All files but `parallelize.py` import torch.
"""
