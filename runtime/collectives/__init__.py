"""AllReduce, AllGather and the other collectives, as sends and receives on links.

Start with `flat.py`. `hierarchical.py` serves groups that span several hosts.
"""
