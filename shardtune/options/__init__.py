"""What a user can ask for, checked.

Start with `settings.py`. A new option takes three lines: an `option(default, check)` field of
`Settings`, a keyword of `api.search` with the same name, and a flag in `cli/searching.py`. An
option of training is a field of `Training`, with its check in `settings.py`. Stored runs need no
change: they count as having the default (see `store/identity.py`).
"""
