"""The run folder: reading it, writing it, and its results as DataFrames.

Start with `reader.py` and `writer.py`. The trials are kept in SQLite (`trials.py`, `database.py`),
with a copy for Optuna's tools (`optuna_study.py`). `migrations.py` upgrades older formats, and
`identity.py` tells whether a folder holds the same search. A run at a URI is worked on as a local
copy (`working_copy.py`).
"""
