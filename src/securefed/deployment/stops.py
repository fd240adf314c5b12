"""What the coordinator and the other sites say when a member has stopped in a run that it had joined."""

from collections.abc import Collection, Mapping
from typing import Literal

from securefed.protocol.manifest import Manifest

Stop = Literal["lost", "stopped"]

_CAUSES: dict[Stop, str] = {
    "lost": "has lost its run folder",
    "stopped": "has stopped, and only that site knows why",
}
_NEW_RUN = (
    "restore nothing from a backup, and start a new run: "
    "end every `serve` and `join`, give the plan a new `name`, and run them again. "
    "In a private run, `securefed ledger` frees the budget that the old run holds at a site"
)


def describe_stops(stops: Mapping[str, Stop]) -> str:
    """Who has stopped, as one sentence."""
    return f"{listed([f'{name!r} {_CAUSES[stop]}' for name, stop in stops.items()])}."


def describe_outlook(manifest: Manifest, stopped: Collection[str], *, is_blocked: bool) -> str:
    """Whether the run can go on without the stopped members, and what to do if it cannot."""
    them, plan = "it" if len(stopped) == 1 else "them", f"dropouts = {manifest.rules.dropouts}"
    if not is_blocked:
        return f"The run can go on without {them} ({plan})."
    return (
        f"The run cannot go on without {them} ({plan}). "
        "It resumes if a stopped site can `join` again with its run folder as it left it. "
        f"Otherwise {_NEW_RUN}."
    )


def hold_up(manifest: Manifest, indices: Collection[int]) -> str | None:
    """What a waiting site says when the coordinator reports the members at `indices` as stopped.

    The site words it itself, so that it shows no text of the coordinator's. It is None if none has stopped.
    """
    stopped = [name for index, name in enumerate(manifest.names) if index in indices]
    if not stopped:
        return None
    outlook = describe_outlook(manifest, stopped, is_blocked=True).removesuffix(".")
    return f"the coordinator says that {listed([f'{name!r} has stopped' for name in stopped])}. {outlook}"


def listed(troubles: list[str]) -> str:
    """The first ten, and how many follow."""
    more = f"; and {len(troubles) - 10} more" if len(troubles) > 10 else ""
    return "; ".join(troubles[:10]) + more
