"""The ways to take a sum. Each owns its stages, its sizes, and how it hides, adds and opens a vector."""

from securefed.protocol.manifest import Manifest
from securefed.protocol.schemes.ckks import Encrypted
from securefed.protocol.schemes.mask import Masked
from securefed.protocol.schemes.plain import Scheme
from securefed.protocol.schemes.recovery import Recoverable

__all__ = ["Scheme", "scheme_of"]


def scheme_of(manifest: Manifest) -> Scheme:
    """The scheme that the rules in `manifest` name. Each party takes its own."""
    masked = Recoverable if manifest.rules.dropouts else Masked
    return {"plain": Scheme, "mask": masked, "ckks": Encrypted}[manifest.rules.scheme](manifest)
