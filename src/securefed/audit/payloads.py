"""Tests of the payloads that a transcript keeps: are they uniform, under fresh masks, and summed rightly?"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from securefed.audit import chance
from securefed.audit.chance import Words
from securefed.audit.evidence import Check, judged
from securefed.audit.protocol_1 import RecoveryOfProtocol1
from securefed.audit.unmasking import KnownSecrets, Recovery, uniform_words
from securefed.crypto.randomness import BLOCK_BYTES
from securefed.crypto.ring import WORD, Shape, Tally
from securefed.crypto.seal import DEGREE
from securefed.protocol import messages
from securefed.protocol.messages import SETUP, Total
from securefed.protocol.progress import PAYLOAD_BUDGET
from securefed.protocol.release import Declaration
from securefed.protocol.transcript import Entry, Transcript

HEAD_WORDS = 64  # of each upload, to compare with other rounds
PERIODS = (1, DEGREE, BLOCK_BYTES // WORD.itemsize)  # at which a mask might start again within a vector


class Series:
    """Vectors of one kind and length that should be independent and uniform."""

    def __init__(self) -> None:
        self.count, self.least = 0, 1.0
        self.by_position = np.zeros(1)

    def add(self, words: Words) -> None:
        """Take in one vector of `words`."""
        surprise = chance.surprise(words)
        self.count, self.by_position = self.count + 1, self.by_position + surprise
        self.least = min(self.least, chance.of_surprise(surprise.sum(), len(words)))

    def chance(self) -> float:
        """Of its smallest vector, or of the position that is smallest over all of its vectors."""
        return 2 * min(self.least * self.count, chance.of_surprise(self.by_position, self.count))


class Payloads:
    """Goes through a transcript once, holding one round at a time."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript, self._rules, self._scheme = transcript, transcript.rules, transcript.scheme
        self._recovery = (RecoveryOfProtocol1 if transcript.version == 1 else Recovery)(self._scheme)
        self._series: dict[tuple[str, str, int], Series] = defaultdict(Series)  # by kind, subject and length
        self._bytes: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros((4, 256), np.int64))
        self._heads: dict[str, list[tuple[int, Words]]] = defaultdict(list)
        self._repeats: dict[str, list[float]] = defaultdict(list)
        self._wrong_sums: list[str] = []
        self._uploads = self._tested = self._words = self._summed = self._kept_bytes = self._missing = 0
        for _, entries in groupby(transcript.entries(), key=lambda entry: entry.round):
            self._take(list(entries))
        self._faults = self._not_uniform()
        self.readable = set(self._faults.values())  # the kinds of message whose payloads are not uniform

    def upload_bytes(self, shape: Shape, sender: int) -> int:
        """The size of the payload with which `sender` uploads a vector of this `shape`."""
        return self._scheme.vector_bytes(shape) + self._tag_bytes(shape) + self.offer_bytes(sender)

    def offer_bytes(self, sender: int) -> int:
        """The size of an offer of `sender`."""
        return self._recovery.offer_bytes(sender)

    def hiding(self) -> Check:
        """Whether every hidden payload looks uniform."""
        faults = list(self._faults)
        if self._rules.scheme == "plain" and self._uploads:
            seen = f" The bytes show it. {faults[0]}" if faults else ""
            return Check("hiding", "failed", f"The plan sends every client's update in the clear.{seen}")
        return self._judged("hiding", faults, "look uniform, without the masks that the coordinator knows")

    def reuse(self) -> Check:
        """Whether every mask is fresh."""
        if self._rules.scheme == "plain":
            return Check("reuse", "not promised", "The plan uses no masks.")
        chances = {text: min(own) * len(own) for text, own in self._repeats.items()}
        for name, heads in self._heads.items():
            # Uploads under one mask have nearly the same first word, however many rounds lie between.
            pairs = [(pair, 0) for pair in pairwise(heads)]
            pairs += [(pair, 1) for pair in pairwise(sorted(heads, key=lambda head: head[1][0]))]
            tests = [
                (_of_difference(a[1][skip:], b[1][skip:]), *sorted((a[0], b[0]))) for (a, b), skip in pairs
            ]
            if tests:
                least, first, second = min(tests)
                text = f"The uploads of {name!r} in rounds {first} and {second} are under the same mask."
                chances[text] = least * len(tests)
        if all(len(heads) < 2 for heads in self._heads.values()):
            return Check("reuse", "not checked", "The transcript keeps no two payloads of one client.")
        evidence = "show no mask that repeats across rounds, clients or parts of a vector"
        return self._judged("reuse", chance.alarms(chances), evidence)

    def sums(self) -> Check:
        """Whether each sum that is kept is the sum of its uploads."""
        if self._missing and (self._rules.transcript == "all" or self._kept_bytes <= PAYLOAD_BUDGET):
            return Check(
                "sums", "failed", f"{self._missing:,} payloads that the transcript must keep are gone."
            )
        if not self._summed:
            return Check("sums", "not checked", "The transcript keeps no round's payloads whole.")
        return judged("sums", self._wrong_sums, f"The {self._summed:,} sums that are kept whole add up.")

    def _judged(self, name: str, faults: list[str], evidence: str) -> Check:
        if not faults and not self._tested:
            return Check(name, "not checked", "The transcript keeps no upload's payload.")
        kept = f"{self._tested:,} of {self._uploads:,} uploads are kept whole. Their {self._words:,} words"
        return judged(name, faults, f"{kept} {evidence}.")

    def _not_uniform(self) -> dict[str, str]:
        """What chance does not explain, and the kind of message that shows it."""
        by_text: dict[tuple[str, str], list[float]] = defaultdict(list)
        for (kind, subject, _), series in self._series.items():
            by_text[f"{subject} lie too near zero to be hidden.", kind].append(series.chance())
        for (kind, subject), counts in self._bytes.items():
            by_text[f"{subject} are too uneven to be hidden.", kind].append(chance.of_histograms(counts))
        kinds = dict(by_text.keys())
        chances = {text: min(own) * len(own) for (text, _), own in by_text.items()}
        return {text: kinds[text] for text in chance.alarms(chances)}

    def _tag_bytes(self, shape: Shape) -> int:
        return 0 if self._transcript.version == 1 else self._scheme.tag_bytes(shape)

    def _take(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._kept_bytes += len(entry.payload or b"")
            self._missing += entry.payload is None
            self._recovery.note(entry)
            self._take_boxes(entry)
        uploads = [entry for entry in entries if entry.kind == "upload"]
        self._uploads += len(uploads)
        total = next((entry for entry in entries if entry.kind == "total"), None)
        fields = total and messages.validated(Total, total.fields)
        known = self._recovery.known(entries, fields) if fields else KnownSecrets()
        contributors, summed = fields.contributors if fields else (), []
        for entry in uploads:
            declared = messages.validated(Declaration, entry.fields)
            signed, shape = entry.statement, declared.vector_shape
            if not (
                signed and entry.payload and len(entry.payload) == self.upload_bytes(shape, signed.sender)
            ):
                continue
            size = self._scheme.vector_bytes(shape)
            payload = entry.payload[: size + self._tag_bytes(shape)]
            if known.seeds:
                payload = bytes(known.strip(Tally.read(shape, payload), signed).payload())
            words = uniform_words(self._scheme, payload[:size])
            self._test(entry, declared.label, payload[:size], words)
            if signed.sender in contributors:
                summed.append((payload, words))
        if total and total.payload and (total.round == SETUP or (summed and self._rules.is_blind)):
            is_of_keys = total.round == SETUP  # as ckks had in protocol 1
            words = (
                np.frombuffer(total.payload, WORD)
                if is_of_keys
                else uniform_words(self._scheme, total.payload[:size])
            )
            self._series["total", "The coordinator's sums", len(words)].add(words)
        if (
            total
            and total.payload is not None
            and summed
            and len(summed) == len(contributors)
            and known.complete
        ):
            self._test_together(total, declared.label, shape, summed)

    def _take_boxes(self, entry: Entry) -> None:
        """Test what is sealed. ML-KEM's ciphertexts are left out, since they are not quite uniform."""
        sealed = entry.payload or b""
        if entry.kind == "upload" and entry.statement:
            sealed = sealed[len(sealed) - self.offer_bytes(entry.statement.sender) :]
        elif entry.kind not in ("group", "keys", "offer") and (entry.kind, self._transcript.version) != (
            "setup",
            1,
        ):
            return
        if sealed:
            self._count_bytes(entry.kind, f"Bytes in the {entry.kind} messages of {entry.sender!r}", sealed)

    def _test(self, upload: Entry, label: str, payload: bytes, words: Words) -> None:
        name = str(upload.sender)
        self._tested, self._words = self._tested + 1, self._words + len(words)
        self._series["upload", f"Values in the {label!r} uploads of {name!r}", len(words)].add(words)
        self._count_bytes("upload", f"Bytes in the uploads of {name!r}", payload)
        self._heads[name].append((upload.round, words[:HEAD_WORDS].copy()))
        for period in PERIODS:
            repeats = self._repeats[f"A mask of {name!r} repeats within one upload."]
            repeats.append(_of_difference(words[period:], words))

    def _test_together(
        self, total: Entry, label: str, shape: Shape, uploads: Sequence[tuple[bytes, Words]]
    ) -> None:
        if len({len(payload) for payload, _ in uploads}) > 1:
            self._wrong_sums.append(f"The uploads of round {total.round} differ in size.")
            return
        tally = self._scheme.running_sum(shape, self._tag_bytes(shape))
        for payload, _ in uploads:
            tally.add(payload)
        self._summed += 1
        if tally.payload() != total.payload:
            self._wrong_sums.append(f"The sum of round {total.round} is not the sum of its uploads.")
        # The sum fixes the last upload. All the others are independent, and so can be tested as one.
        free = [words for _, words in uploads[:-1]]
        for words in free:
            self._series["upload", f"Values in the clients' {label!r} uploads", len(words)].add(words)
        for first, second in pairwise(free):
            repeats = self._repeats[
                "Two clients' masks in one round are equal, or cancel without the others."
            ]
            repeats += [chance.of_small(first - second), chance.of_small(first + second)]

    def _count_bytes(self, kind: str, subject: str, payload: bytes) -> None:
        content = np.frombuffer(payload, np.uint8)
        self._bytes[kind, subject] += [np.bincount(content[lane::4], minlength=256) for lane in range(4)]


def _of_difference(first: Words, second: Words) -> float:
    return chance.of_small(first[: len(second)] - second[: len(first)])
