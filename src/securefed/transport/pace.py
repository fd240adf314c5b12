"""How slow a transfer may be. Its length has no limit in time: only a stall or a trickle ends it."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

STALL_SECONDS = 60.0
LEAST_RATE = 16_000  # bytes a second
PIECE_BYTES = 2**16
TCP_NOTSENT_LOWAT = 25  # Linux's number, which portable builds of Python lack


def pieces(content: bytes, size: int = PIECE_BYTES) -> Iterator[bytes]:
    """`content` in pieces of at most `size` bytes."""
    return (content[start : start + size] for start in range(0, len(content), size))


def shorten_queue(connection: socket.socket) -> None:
    """Keep the system's queue of unsent bytes for `connection` short.

    It would otherwise hold megabytes, and a sender that waits for them to leave would see a stall.
    """
    connection.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, 2 * PIECE_BYTES)


@asynccontextmanager
async def paced() -> AsyncIterator[Callable[[int], None]]:
    """Gives a function that takes the size of each piece that has moved.

    Raises TimeoutError once the transfer is STALL_SECONDS behind LEAST_RATE. A fast start earns no credit.
    """
    clock = asyncio.get_running_loop().time
    deadline = clock() + STALL_SECONDS
    async with asyncio.timeout_at(deadline) as limit:

        def moved(size: int) -> None:
            nonlocal deadline
            deadline = min(deadline + size / LEAST_RATE, clock() + STALL_SECONDS)
            limit.reschedule(deadline)

        yield moved
