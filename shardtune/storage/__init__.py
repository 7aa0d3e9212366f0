"""What shardtune stores, in a folder or at a URI: runs in `runs`, checkpoints in `checkpoints`."""
