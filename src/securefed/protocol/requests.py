"""Where a run stands, and the requests that follow from that alone."""

from dataclasses import dataclass, field
from functools import cache, partial

from securefed.protocol import messages
from securefed.protocol.manifest import Manifest
from securefed.protocol.messages import NOTHING, SETUP, Fields, Stage
from securefed.protocol.store import Store

MAX_TOTALS = 1024  # in one request


@dataclass
class CoordinatorState:
    """The coordinator's state as of the start of a stage."""

    asked: list[int]
    positions: list[int]  # the latest round in which each client has signed something
    stage: Stage = "hello"
    round: int = SETUP
    run: bytes = NOTHING
    head: bytes = NOTHING
    layout: bytes = NOTHING
    key_set: bytes = NOTHING
    shape: list[int] = field(default_factory=list)
    done: bool = False
    oldest: int = SETUP  # of the totals kept for clients that are behind
    kept: int = 0  # bytes of payloads in the transcript
    sampling_from: int = 2**31


def write_requests(
    manifest: Manifest, progress: CoordinatorState, store: Store, indices: list[int]
) -> dict[str, bytes]:
    """The current request for each client in `indices`, by name. Equal requests share their bytes."""
    write, requests = cache(partial(_write, manifest, progress, store)), {}
    for index in indices:
        position = progress.positions[index]
        if manifest.rules.dropouts:
            has_boxes = progress.stage == "upload"
        else:
            has_boxes = manifest.rules.scheme == "ckks" and position == SETUP != progress.round
        requests[manifest.names[index]] = write(position, store[f"boxes {index}"] if has_boxes else b"")
    return requests


def _write(
    manifest: Manifest, progress: CoordinatorState, store: Store, position: int, sealed: bytes
) -> bytes:
    fields: Fields = {"ask": progress.stage, "run": progress.run, "round": progress.round}
    if progress.stage == "hello":
        return messages.header(fields) + manifest.document
    if position == SETUP and (manifest.rules.scheme != "ckks" or progress.stage == "setup"):
        fields["hellos"], position = store["hello"], 0
    if sealed:
        fields["sealed"] = sealed

    totals: list[bytes] = []
    room = messages.CATCH_UP_BYTES
    for round in range(position, progress.round):
        total = store[f"total {round}"]
        room -= len(total) if totals else 0
        if room < 0 or len(totals) == MAX_TOTALS:
            fields |= {"ask": "sync", "round": round}
            break
        totals.append(total)
    if totals:
        fields["totals"] = [len(total) for total in totals]

    if fields["ask"] in ("confirm", "reveal"):
        fields["survivors"] = progress.asked
    if manifest.rules.dropouts and fields["ask"] in ("upload", "reveal"):
        fields["statements"] = store["keys" if fields["ask"] == "upload" else "confirm"]
    if fields["ask"] == "finish":
        fields["statements"] = store["close"]
    return b"".join([messages.header(fields), *totals])
