"""Silence a library's warnings without harm to the host's filters."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def ignoring_warnings(package: str) -> Iterator[None]:
    """Ignore, for a block, the warnings that come from a package.

    `warnings.catch_warnings` saves and restores all filters, so two threads in it can leave the wrong ones
    behind. This adds one filter and takes that one away.
    """
    entry = ("ignore", None, Warning, re.compile(rf"{re.escape(package)}(\.|$)"), 0)
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # the host has reset its filters meanwhile
            filters.remove(entry)
