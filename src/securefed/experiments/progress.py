"""A progress bar for a terminal, a log file or a notebook."""

import html
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TimeElapsedColumn

Report = Callable[[float], None]
NOTEBOOK_SECONDS, LOG_SECONDS = 0.5, 30.0  # between two updates


@contextmanager
def progress_bar(title: str, shown: bool) -> Iterator[Report]:
    """Gives a function that takes the share of the work that is done, from 0 to 1.

    If `shown`, a notebook gets one output that is updated in place, and a terminal a bar on standard error.
    Any other standard error gets a plain line at the start, each half minute and at the end.
    """
    if not shown:
        yield lambda _: None
        return
    console = Console(stderr=True)
    if console.is_jupyter:
        bar = _updates(title, _notebook_output(), NOTEBOOK_SECONDS)
    elif console.file.isatty() and console.is_interactive:
        bar = _terminal_bar(title, console)
    else:
        bar = _updates(title, lambda _, line: print(line, file=sys.stderr, flush=True), LOG_SECONDS)
    with bar as report:
        yield report
        report(1)


@contextmanager
def _terminal_bar(title: str, console: Console) -> Iterator[Report]:
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    # Redirecting would swap the streams of the whole process, and two threads would restore them wrongly.
    with Progress(
        *columns, console=console, refresh_per_second=4, redirect_stdout=False, redirect_stderr=False
    ) as progress:
        task = progress.add_task(escape(title), total=1)
        yield lambda done: progress.update(task, completed=done)


@contextmanager
def _updates(title: str, show: Callable[[float, str], None], seconds: float) -> Iterator[Report]:
    """Calls `show` with the share and a line of text: first, last, and at most once in `seconds` between."""
    start, due, share = monotonic(), -math.inf, 0.0

    def line(ending: str = "") -> str:
        return f"{title}: {share:.0%} after {timedelta(seconds=round(monotonic() - start))}{ending}"

    def report(done: float) -> None:
        nonlocal due, share
        share, now = done, monotonic()
        if now >= due and done < 1:
            due, left = now + seconds, round((now - start) * (1 - done) / done) if done else 0
            show(done, line(f", about {timedelta(seconds=left)} left" if left else ""))

    report(0)
    try:
        yield report
    finally:
        show(share, line("" if share >= 1 else ", stopped"))


def _notebook_output() -> Callable[[float, str], None]:
    """Rich's own bar needs ipywidgets, and leaves nothing in a saved notebook."""
    from IPython.display import display

    output = display({"text/plain": ""}, raw=True, display_id=True)

    def show(done: float, line: str) -> None:
        bar = f'<progress value="{done:.3f}"></progress> {html.escape(line)}'
        output.update({"text/plain": line, "text/html": bar}, raw=True)

    return show
