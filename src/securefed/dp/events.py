"""Privacy as data: frozen values that say what was released, for accountants to interpret."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gaussian:
    """A number of releases of the Gaussian mechanism, each on a Poisson sample of the units.

    A unit is what epsilon protects: an asset or a client. Neighbouring data sets differ by adding or removing
    one unit.

    Args:
        noise_multiplier: the standard deviation of the noise in each entry, divided by the clip, which is the
            largest L2 norm by which one unit can move the released vector. 0 means no noise.
        sampling_rate: each unit's chance of being in a release. 1.0 is the full batch.
        steps: the number of releases.
    """

    noise_multiplier: float
    sampling_rate: float = 1.0
    steps: int = 1
