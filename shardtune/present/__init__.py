"""What people read about a run: the summary, `show`, the progress bar and the HTML report.

Start with `summary.py`.
"""
