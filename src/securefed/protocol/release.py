"""Between a learner's vectors and a sum's integers: the one place that rounds, adds noise and projects."""

import math
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from securefed.crypto.fixedpoint import Layout, choose_grid
from securefed.crypto.keys import digest
from securefed.crypto.ring import Shape, Tally
from securefed.dp.events import Gaussian
from securefed.dp.noise import ROUNDING, Noise, largest_step, share_deviation
from securefed.errors import InputError, RunError
from securefed.protocol.learner import Query, Vector
from securefed.protocol.messages import MAX_SEGMENTS, MAX_WORDS, Count, Fields, Strict
from securefed.protocol.refusals import OutOfRange

NOISE_REACH = 12  # deviations of noise that the range leaves room for
MAX_LIMBS = 32
MAX_LABEL = 200
Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Declaration(Strict):
    """What an upload says in the clear about its sum. Any other field is left for an audit to find."""

    model_config = ConfigDict(extra="ignore")

    label: str = Field(max_length=MAX_LABEL)
    shape: tuple[Count, Count, Annotated[int, Field(ge=0, le=MAX_LIMBS)]]
    grids: tuple[tuple[Count, Annotated[int, Field(ge=-1000, le=1000)], Count], ...] | None
    charge: tuple[Size, Size, Count] | None
    clip: Size | None
    shares: Count

    @property
    def vector_shape(self) -> Shape:
        """The declared shape."""
        return Shape(*self.shape)

    @property
    def event(self) -> Gaussian | None:
        """The declared charge, or None for an upload without differential privacy."""
        return Gaussian(*self.charge) if self.charge else None


@dataclass(frozen=True)
class Release:
    """How the vector for one `query` is rounded and noised.

    `layout` gives its grids. `shares` is how many clients' noise adds up to all of it, and `deviation` is the
    standard deviation of this client's share, in the vector's own units. `radius` is the L2 norm that no
    honest total exceeds.
    """

    query: Query
    layout: Layout
    shares: int
    deviation: float  # of this client's share of the noise
    radius: float

    @cached_property
    def digest(self) -> bytes:
        """A digest of the label and the grids. It holds no float, so replicas may differ in the last bit."""
        numbers = (number for grid in self.layout.grids for number in grid)
        return digest("layout", self.query.label.encode(), self.shares, *numbers)

    def declaration(self, *, is_blind: bool) -> Fields:
        """The fields of a `Declaration`, for a coordinator that `is_blind` to the sums or is not."""
        query = self.query
        noise, rate, steps = astuple(query.charge) if query.charge else (0, 0, 0)
        return {
            "label": query.label,
            "shape": self.layout.shape,
            # A grid may follow from earlier sums, and would then tell of them.
            "grids": None if is_blind else self.layout.grids,
            "charge": (float(noise), float(rate), int(steps)) if query.charge else None,
            "clip": None if query.clip is None else float(query.clip),
            "shares": self.shares,
        }

    def quantise(self, vector: NDArray[np.floating], noise: Noise, tag_bytes: int = 0) -> tuple[Tally, int]:
        """The `vector` on its grids with its `noise`, and how many values had to be forced into range.

        The tally has room for a tag of `tag_bytes`.
        """
        query, forced, start = self.query, 0, 0
        if vector.shape != (query.length,):
            raise RunError(f"{query.label}: the learner gave shape {vector.shape}, not ({query.length},)")
        for segment in query.segments:
            part = slice(start, start := start + segment.length)
            values, bound = vector[part], segment.bound
            if -bound <= float(values.min(initial=0)) and float(values.max(initial=0)) <= bound:
                continue
            if query.charge is None:
                worst = values[np.argmax(np.abs(values))]
                raise OutOfRange(f"{query.label}: a value of {worst:g} is outside the bound of {bound:g}")
            # An error would depend on the data. Projecting onto the range never moves two vectors apart.
            vector = vector.astype(np.float64, copy=not forced)
            within = np.clip(np.nan_to_num(vector[part], posinf=0, neginf=0), -bound, bound)
            forced += int(np.count_nonzero(within != values))
            vector[part] = within
        tally, grids = self.layout.encode(vector, tag_bytes), self.layout.grids
        if self.deviation:
            noise.prepare(tally.payload())
            draws = (noise.integers(grid.length, self.deviation / 2.0**grid.exponent) for grid in grids)
            self.layout.shift(tally, draws)
        return tally, forced

    def total(self, tally: Tally) -> Vector:
        """The vector that a summed `tally` stands for, projected onto the ball of the `radius`."""
        total = self.layout.decode(tally)
        if self.radius < math.inf and np.einsum("i,i", total, total) > 0.99 * self.radius * self.radius:
            # The last bits of the quick sum depend on the hardware, and replicas must agree.
            total *= min(1.0, self.radius / math.sqrt(math.fsum(total * total)))
        return total


def plan_release(query: Query, clients: int, honest: int) -> Release:
    """Lay out a sum over `clients`, of whom `honest` can be counted on for their share of the noise."""
    if len(query.segments) > MAX_SEGMENTS or len(query.label) > MAX_LABEL:
        raise InputError(f"a sum has at most {MAX_SEGMENTS} segments and {MAX_LABEL} characters of label")
    shares, deviation, coarsest, radius = 1, 0.0, None, math.inf
    if query.clip is not None:
        if query.charge is None:
            raise InputError(f"{query.label}: a query with a clip needs a charge")
        shares = honest if query.distributed else 1
        deviation = share_deviation(query.clip, query.charge.noise_multiplier, shares)
        coarsest = largest_step(query.clip, query.charge.noise_multiplier, query.length, shares)
        noise = deviation * math.sqrt(clients) * (math.sqrt(query.length) + NOISE_REACH)
        radius = query.norm + noise + clients * ROUNDING * query.clip
    grids = []
    for segment in query.segments:
        if segment.length < 0 or not segment.bound >= 0:
            raise InputError(f"{query.label}: a length or a bound is negative or not a number")
        precision = min((step for step in (segment.precision, coarsest) if step is not None), default=None)
        reach = segment.bound + NOISE_REACH * deviation
        grids.append(choose_grid(int(segment.length), reach, precision, clients))
    layout = Layout(tuple(grids))
    if layout.shape.words > MAX_WORDS:
        raise InputError(f"{query.label}: a sum holds at most {MAX_WORDS:,} words of 32 bits")
    return Release(query, layout, shares, deviation, radius)
