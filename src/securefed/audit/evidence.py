"""What an audit gathers, as plain values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

PROMISES = {
    "plan": "The folder's plan is the one that the clients signed",
    "chain": "Signatures, hashes and the chain of sums hold",
    "closing": "The clients confirmed the last sum",
    "sites": "The sites' own records match the transcript",
    "sums": "Each sum is the sum of its uploads",
    "fields": "Every field is known, and none tells clients apart",
    "hiding": "No client's update can be read",
    "reuse": "No mask is used twice",
    "budget": "The declared charges stay within epsilon",
    "rerun": "The plan, run again, describes the same sums",
    "uploads": "The uploads help no measurement beyond the sums",
    "clipping": "One unit moves a sum by at most the clip",
    "noise": "The noise is as large as charged, and fresh",
    "canaries": "Canaries show no more than the claimed epsilon",
    "drills": "Clients refuse a cheating coordinator",
}
PRIVACY_PROMISES = ("budget", "clipping", "noise", "canaries")
Status = Literal["passed", "failed", "not checked", "not promised"]


class CannotCheck(Exception):
    """A check or a measurement cannot run. The text says why."""


@dataclass(frozen=True)
class Check:
    """`name` is a key of PROMISES. A failed check is a finding."""

    name: str
    status: Status
    detail: str


def judged(name: str, faults: Sequence[str], evidence: str) -> Check:
    """The check of this `name`: failed with the first of `faults`, or else passed with `evidence`."""
    if not faults:
        return Check(name, "passed", evidence)
    more = f" (And {len(faults) - 1:,} more like it.)" if len(faults) > 1 else ""
    return Check(name, "failed", faults[0] + more)


def sentence(error: Exception) -> str:
    """The text of an `error`, with a capital and a full stop."""
    text = str(error)
    return f"{text[:1].upper()}{text[1:]}."
