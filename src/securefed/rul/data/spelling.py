"""How one site writes numbers and dates. What one of its tables shows settles what another leaves open."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Literal

from securefed.errors import InputError
from securefed.rul.site_tables import DAY_FIRST, MONTH_FIRST, Form

type Choice = Literal["decimal", "dates"]

OPPOSITES = ({".", ","}, {DAY_FIRST, MONTH_FIRST})


class Undecided(InputError):
    """A table can be read in two ways, and nothing has settled which."""


class Spelling:
    """A site's declared `form`, and what its tables have shown so far.

    While the form `is_binding`, as in training, a table may not contradict it. One asset's cell would
    otherwise change how all others are read.
    """

    def __init__(self, form: Form | None = None) -> None:
        self.form = form or Form()
        self.shown = defaultdict[Choice, set[str]](set)
        self.is_binding = True

    def show(self, choice: Choice, value: str, source: str) -> str:
        """Take note that the table `source` has shown this `value`, and give it back."""
        declared = getattr(self.form, choice)
        if self.is_binding and {value, declared} in OPPOSITES:
            raise InputError(
                f"{source} has {choice} = {value!r}, and its form says {declared!r}: correct one of them"
            )
        self.shown[choice].add(value)
        return value

    def settled(self, choice: Choice) -> str | None:
        """What the tables and the form agree on. Where tables differ, the form decides."""
        declared, shown = getattr(self.form, choice), self.shown[choice]
        if len(shown) != 1:
            return declared
        (only,) = shown
        return None if {only, declared} in OPPOSITES else only

    def settled_form(self) -> Form:
        """The form with what the tables have shown, where it leaves that open."""
        found: dict[str, str | None] = {
            choice: self.settled(choice) for choice in self.shown if not getattr(self.form, choice)
        }
        return self.form.model_copy(update=found)


def read_each[Table, Read](tables: Iterable[Table], read: Callable[[Table], Read]) -> list[Read]:
    """What `read` gives for each of the `tables`. An undecided one is read again after the others."""
    found, undecided = {}, {}
    for index, table in enumerate(tables):
        try:
            found[index] = read(table)
        except Undecided:
            undecided[index] = table
    found |= {index: read(table) for index, table in undecided.items()}
    return [found[index] for index in range(len(found))]
