"""Making graphs, and making new graphs from old ones.

Start with `builder.py`. Passes use `rewrite.py`.
"""
