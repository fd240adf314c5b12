"""The coordinator's requests, which follow from its state alone."""

from functools import cache, partial
from typing import Any

from securefed.protocol import messages
from securefed.protocol.messages import SETUP, Fields, Kind
from securefed.protocol.progress import CoordinatorRun
from securefed.protocol.stages import Stage

MAX_TOTALS = 1024  # in one request


def write_requests(stage: Stage, indices: list[int]) -> dict[str, bytes]:
    """The request of this `stage` for each client in `indices`, by name. Equal requests share their bytes."""
    run, requests = stage.run, {}
    write = cache(partial(_write, run))
    for index in indices:
        position, ask = run.state.positions[index], stage.asked[index]
        start = _start(run, index) if position == SETUP else {}
        parts = tuple(start.items()), tuple(stage.fields(index).items())
        requests[run.manifest.names[index]] = write(ask, max(position, 0), *parts)
    return requests


def _start(run: CoordinatorRun, index: int) -> Fields:
    """What the client at `index` may still lack of the pairs' secrets and of the group key."""
    state, store, fields = run.state, run.store, dict[str, Any]()
    if state.stage not in ("hello", "setup") and index not in state.dealers:
        fields |= {"setups": store["setups"], "capsules": store[f"capsules {index}"]}
    if state.round != SETUP:
        fields |= {"dealers": tuple(state.dealers), "seeds": store[f"seeds {index}"]}
    return fields


def _write(
    run: CoordinatorRun,
    ask: Kind,
    position: int,
    start: tuple[tuple[str, Any], ...],
    of_stage: tuple[tuple[str, Any], ...],
) -> bytes:
    fields: Fields = {"ask": ask, "run": run.state.run, "round": run.state.round, **dict(start)}
    if ask == "hello":
        return messages.header(fields) + run.manifest.document
    totals: list[bytes] = []
    room = messages.CATCH_UP_BYTES
    for round in range(position, run.state.round):
        total = run.store[f"total {round}"]
        room -= len(total) if totals else 0
        if room < 0 or len(totals) == MAX_TOTALS:
            fields |= {"ask": "sync", "round": round}
            break
        totals.append(total)
    else:
        fields.update(of_stage)
    if totals:
        fields["totals"] = [len(total) for total in totals]
    return b"".join([messages.header(fields), *totals])
