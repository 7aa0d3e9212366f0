"""What shardtune stores, in a folder or at a URI: runs in `runs`, checkpoints in `checkpoints`.

Both reach their files through `location.py`, and keep a second writer out with `locks.py`.
"""
