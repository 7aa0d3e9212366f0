"""What other libraries' trainers need of a parallelized module, and it of them.

Each file is named for a library, and is the only one that relies on that library's private names,
which it lists as `PRIVATE`. Start with `transformers.py`. Lightning and Ray Train need nothing.
"""
