"""A run's notes as a reader takes them in: one line for each kind."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

# What differs between two notes of one kind: a list in brackets at the end, names in quotes, and numbers
_PARTICULARS = re.compile(r""" \(.*\)\Z|(?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+(?:[,.]\d+)*""")


@dataclass(frozen=True)
class NoteGroup:
    """The `notes` that say the same of different clients, columns or counts."""

    notes: list[str]

    @property
    def line(self) -> str:
        """The first note, and how many there are beside it."""
        first, *others = self.notes
        return f"{first} (and {len(others):,} more like it)" if others else first


def group_notes(notes: Iterable[str], clients: Collection[str]) -> list[NoteGroup]:
    """The `notes` by kind, in the order of each kind's first. A note may start with one of the `clients`."""
    kinds: dict[str, list[str]] = {}
    for note in notes:
        starts = (colon.end() for colon in re.finditer(": ", note) if note[: colon.start()] in clients)
        kind = _PARTICULARS.sub("", note[max(starts, default=0) :].removeprefix("test data: "))
        kinds.setdefault(kind, []).append(note)
    return [NoteGroup(own) for own in kinds.values()]
