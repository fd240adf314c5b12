"""A site's ledger in words."""

from collections.abc import Iterator
from pathlib import Path

from securefed.deployment.site import Site
from securefed.dp.accounting import epsilon


def describe_ledger(site: Site, home: Path) -> Iterator[str]:
    """Lines on what the site has spent, released without differential privacy, and reserved."""
    ledger, policy = site.open_ledger(home), site.policy
    private = len({entry.run for entry in ledger.entries()})
    yield (
        f"Ledger: epsilon {ledger.counted():.3g} counted against the cap of {policy.cap:g} "
        f"at delta {policy.delta:g}, in {private} private {_runs(private)}"
    )
    if others := len(ledger.runs_without_dp()):
        yield (
            f"This site has also taken part in {others} {_runs(others)} without differential privacy, "
            "so no epsilon covers all that it has sent."
        )
    for held in (reservations := ledger.reservations()):
        yield (
            f"Reserved as {held.id}: epsilon {epsilon(held.events, policy.delta):.3g}, "
            f"since {held.since:%Y-%m-%d %H:%M} UTC, for {held.folder or 'a client without a folder'}"
        )
    if reservations:
        yield f"If a run is abandoned, `securefed ledger {home} --release ID` frees what it has not spent."


def _runs(count: int) -> str:
    return "run" if count == 1 else "runs"
