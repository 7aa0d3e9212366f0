"""What people read about a run: the summary, `show`, the progress bar and the HTML report.

Start with `trial.py`, which gathers what is said of one trial: the purpose of each mesh axis
(`axes.py`), the plan in a sentence (`sentence.py`), its stages (`stages.py`) and its modules
(`explain.py`). `plan_text.py` prints these for `show`, and `summary.py` the tables of trials.
"""
