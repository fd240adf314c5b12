"""The budget spent, as the sites' uploads declare it. Their own ledgers are the record that counts."""

from collections import Counter, defaultdict
from dataclasses import replace

from securefed.dp.accounting import epsilon, merged
from securefed.dp.events import Gaussian
from securefed.errors import InputError
from securefed.protocol import messages
from securefed.protocol.refusals import Malformed
from securefed.protocol.release import Declaration
from securefed.protocol.transcript import Transcript


class DeclaredCharges:
    """Reads the transcript once and then follows the run, so that a report costs the same in every round."""

    def __init__(self, transcript: Transcript) -> None:
        self._steps: defaultdict[int, Counter[Gaussian]] = defaultdict(Counter)  # by site and kind of step
        self._last_round: dict[int, int] = {}
        self._is_sound = True
        for entry in transcript.entries("upload", payloads=False):
            assert entry.statement
            self.add(entry.statement, entry.fields)

    def add(self, upload: messages.Statement, fields: messages.Fields) -> None:
        """Count an upload, unless it has arrived before."""
        if upload.round <= self._last_round.get(upload.sender, messages.SETUP):
            return
        self._last_round[upload.sender] = upload.round
        try:
            event = messages.validated(Declaration, fields).event
            for charge in merged([event] if event else []):
                self._steps[upload.sender][replace(charge, steps=1)] += charge.steps
        except Malformed, InputError:
            self._is_sound = False

    def epsilon(self, delta: float) -> float | None:
        """The largest among the sites, or None if one has declared a charge that makes no sense."""
        if not self._is_sound:
            return None
        # An epsilon takes a tenth of a second, so sites that took only some of another's steps are left out.
        largest: list[Counter[Gaussian]] = []
        for steps in sorted(self._steps.values(), key=Counter.total, reverse=True):
            if not any(steps <= other for other in largest):
                largest.append(steps)
        charges = ([replace(step, steps=count) for step, count in steps.items()] for steps in largest)
        return max((epsilon(own, delta) for own in charges), default=0.0)
