"""The named ways in which one party refuses another's message."""

from securefed.errors import RunError

OUTDATED = "this run began under an earlier release, whose protocol is no longer spoken, and cannot go on"


class Refusal(RunError):
    """A message was refused, and nothing was released in answer to it."""


class Malformed(Refusal):
    """The bytes are cut short, too long, or not a message of this version."""


class PlanMismatch(Refusal):
    """The other party has another plan, other rules or another roster."""


class UnknownClient(Refusal):
    """A message comes from an identity that is not in the roster."""


class Forgery(Refusal):
    """A signature, a hash or a seal does not match."""


class Replay(Refusal):
    """A message belongs to another run, round or stage."""


class TooFewClients(Refusal):
    """Fewer clients took part than the rules require."""


class ClientStopped(Refusal):
    """A client did not answer a request. It keeps the reason to itself."""


class Ended(Refusal):
    """The client takes no further part in this run, even after a restart."""


class Fork(Ended):
    """Clients have been shown different sums or different lists of clients."""


class SecondUpload(Ended):
    """The client was asked for another upload in a round for which it has made one."""


class BothShares(Ended):
    """The client was asked to help unmask a round under a second list of survivors."""


class SetBack(Ended):
    """The client's folder is older than what the site has sent or absorbed in this run."""


class BadSum(Ended):
    """A sum does not bear its tag: the coordinator has altered it, or a client has broken the protocol."""


class Outdated(Ended):
    """The run was paused under an earlier version of the protocol."""


class LeftOut(Ended):
    """The run has begun without this client."""


class OutOfRange(Ended):
    """The client's vector is not finite or exceeds its bound, in a sum without differential privacy."""
