"""The progress bar in a log file, a terminal and a notebook."""

import builtins
import io
import sys
from types import SimpleNamespace

import pytest

from securefed.experiments import progress
from securefed.experiments.progress import progress_bar


@pytest.fixture
def work(monkeypatch):
    """Works for `seconds` of a hundred, by a clock of its own."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "monotonic", lambda: clock.now)

    def work(report, seconds=100):
        for clock.now in range(1, seconds + 1):
            report(clock.now / 100)

    return work


def test_a_log_gets_a_few_plain_lines_while_the_work_goes_on(work, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with progress_bar("[b]pumps", True) as report:
        work(report, 70)
        assert capsys.readouterr().err.splitlines() == [
            "[b]pumps: 0% after 0:00:00",
            "[b]pumps: 30% after 0:00:30, about 0:01:10 left",
            "[b]pumps: 60% after 0:01:00, about 0:00:40 left",
        ]
    assert capsys.readouterr() == ("", "[b]pumps: 100% after 0:01:10\n")


def test_work_that_fails_is_not_shown_as_complete(work, capsys):
    with pytest.raises(KeyboardInterrupt), progress_bar("pumps", True) as report:
        work(report, 12)
        raise KeyboardInterrupt
    assert capsys.readouterr().err.splitlines()[-1] == "pumps: 12% after 0:00:12, stopped"


def test_nothing_is_shown_unless_asked_for(work, capsys):
    with progress_bar("pumps", False) as report:
        work(report)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_one_line_that_is_redrawn(work, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("[b]pumps", True) as report:
        work(report)
    last = terminal.getvalue().split("\r")[-1]
    assert "[b]pumps" in last and "100%" in last
    assert terminal.getvalue().count("\n") == 1


@pytest.mark.filterwarnings("error")
def test_a_notebook_gets_one_output_that_is_updated(work, capsys, monkeypatch):
    outputs = []

    def display(first, raw, display_id):
        outputs.append(output := dict(first))
        return SimpleNamespace(update=lambda later, raw: output.update(later))

    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    with progress_bar("<b>pumps", True) as report:
        work(report, 50)
        assert outputs[0]["text/plain"] == "<b>pumps: 50% after 0:00:50, about 0:00:50 left"
    assert [output["text/html"] for output in outputs] == [
        '<progress value="1.000"></progress> &lt;b&gt;pumps: 100% after 0:00:50'
    ]
    assert capsys.readouterr() == ("", "")
