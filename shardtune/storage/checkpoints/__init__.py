"""Checkpoints in safetensors files, which any plan on any number of devices can read.

Nothing here imports torch, and nothing is unpickled. `format.py` describes a checkpoint folder and
writes one. `reader.py` reads any box of a tensor from such a folder, or from the plain and sharded
safetensors files in which Hugging Face models come. `location.py` hides whether a folder is on this
machine or at a URI.
"""
