"""Checkpoints in safetensors files, which any plan on any number of devices can read.

Nothing is unpickled. `format.py` describes a checkpoint's files and `contents.py` what they mean.
Both trainers save through `writer.py`. `reader.py` reads any box of a tensor from a checkpoint, or
from the plain and sharded safetensors files in which Hugging Face models come.
"""
