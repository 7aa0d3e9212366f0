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


def test_long_work_in_a_users_program_is_announced_by_one_rank(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.02)
    said, deadline = "", time.monotonic() + 30
    with progress.announcing("waiting", shown=False), progress.announcing("checking", shown=True):
        while said.count("\n") < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
            said += capsys.readouterr().err
    assert said.count("shardtune: still checking, after ") >= 3 and "waiting" not in said
