import io

from infire_jax import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_bar_on_standard_error(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with progress.progress("Encoding", 2_000_000) as bar:
        bar.update(1_000_000)
        bar.refresh()
    assert "\rEncoding:  50%" in terminal.getvalue()


def test_a_log_gets_nothing_for_short_work(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL", 3600)
    with progress.progress("Encoding", 1000) as bar:
        for _ in range(1000):
            bar.update(1)
    assert capsys.readouterr() == ("", "")


def test_a_log_gets_whole_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0)
    with progress.progress("Compiling", 2, unit="program") as bar:
        bar.update(1)
        bar.update(1)
    out, err = capsys.readouterr()
    assert out == "" and "\r" not in err and err.endswith("\n")
    assert err.splitlines()[-1].startswith("Compiling: 100% 2/2")
