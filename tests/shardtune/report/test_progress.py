import time

from shardtune.report import progress


def test_a_log_says_what_takes_long(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_MOST_SILENT_SECONDS", 0.02)
    said, deadline = "", time.monotonic() + 30
    with progress.search_display(0, None, shown=True) as display:
        display.doing("planning trial 2")
        while "trial 2" not in said and time.monotonic() < deadline:
            time.sleep(0.01)
            said += capsys.readouterr().err
    assert "still planning trial 2, after " in said
