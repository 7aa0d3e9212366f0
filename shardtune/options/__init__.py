"""What a user can ask for, checked.

Start with `search.py`, the list of options. A new option is one field there, from which its flag,
its keyword, its help and its check are made. If a run stores the option, also add the value that
earlier runs had to `storage/runs/unstated.py`. `settings.py` resolves options into `Settings`.
"""
