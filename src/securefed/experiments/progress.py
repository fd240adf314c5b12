"""A progress bar on standard error, for callers that ask for one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TimeElapsedColumn


@contextmanager
def progress_bar(title: str, shown: bool) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share of the work that is done."""
    if not shown:
        yield lambda _: None
        return
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    # Redirecting would swap the streams of the whole process, and two threads would restore them wrongly.
    with Progress(
        *columns,
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as progress:
        task = progress.add_task(escape(title), total=1)
        yield lambda done: progress.update(task, completed=done)
