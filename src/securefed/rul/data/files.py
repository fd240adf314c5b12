"""The files behind a path: itself, a folder's, or those in an archive."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from typing import NamedTuple

from securefed.errors import InputError
from securefed.rul.data import table
from securefed.rul.data.names import natural
from securefed.rul.data.table import check_size

PARQUET = (".parquet", ".pq")
EXCEL = (".xlsx", ".xlsm")
TEXT = (".csv", ".tsv", ".tab", ".txt", ".dat")
PACKED = (".gz", ".zip")
_CLUTTER = re.compile(
    r"[._].*|~\$.*|thumbs\.db|desktop\.ini|readme.*|licen[cs]e.*|.*\.(md|toml|pdf|png|jpg)", re.I
)


class File(NamedTuple):
    """A table's file. `path` may lead into an archive, and `size` is that of the content."""

    path: PurePath
    size: int
    read: Callable[[], bytes]

    @property
    def unpacked(self) -> PurePath:
        """The path without `.gz`."""
        return self.path.with_suffix("") if self.path.suffix.lower() == ".gz" else self.path

    def content(self) -> bytes:
        """The unpacked bytes."""
        try:
            return self.read()
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError) as error:
            raise InputError(f"{self.path} cannot be unpacked: {error!s:.120}") from None


def files(source: Path) -> list[File]:
    """The tables in `source`, within the limits when unpacked.

    Nothing that may hold an asset is passed over.
    """
    if not source.is_dir() and not source.is_file():
        raise InputError(f"{source}: no such file or folder")
    found, size = [], 0
    for path in _table_paths(source) if source.is_dir() else [source]:
        try:
            for file in _unpacked(path):
                found.append(file)
                size += file.size
                check_size(str(source), size=size, files=len(found))
        except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise InputError(f"{path} cannot be unpacked: {error!s:.120}") from None
    if not found:
        raise InputError(f"{source} holds no tables")
    return found


def _table_paths(folder: Path) -> list[Path]:
    """The files of a `folder` that are no clutter, in the order of their names."""
    entries = list(islice(folder.iterdir(), table.MAX_FILES + 1))
    check_size(str(folder), files=len(entries))
    entries.sort(key=lambda path: natural(path.name))
    return [path for path in entries if _is_table(path, PACKED, "folder", is_file=path.is_file())]


def is_clutter(path: PurePath) -> bool:
    """Whether `path` is a hidden file, a README, a picture or the like."""
    is_table = path.suffix.lower() in TEXT + PARQUET + EXCEL + PACKED
    return bool(_CLUTTER.fullmatch(path.name)) and not (is_table and path.name[0] == "_")


def _is_table(path: PurePath, others: tuple[str, ...], place: str, *, is_file: bool = True) -> bool:
    """False for clutter. Anything else that is no table is refused."""
    suffixes = TEXT + PARQUET + EXCEL + others
    if is_clutter(path):
        return False
    if not (is_file and path.suffix.lower() in suffixes):
        raise InputError(f"{path} is not a table ({', '.join(suffixes)}): move it out of the {place}")
    return True


def _unpacked(path: Path) -> Iterator[File]:
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as packed:
            size = packed.seek(table.MAX_BYTES + 1)  # The size that the file states wraps at 4 GiB.
        yield File(path, size, lambda: gzip.decompress(path.read_bytes()))
    elif path.suffix.lower() == ".zip":
        archive = zipfile.ZipFile(
            path
        )  # It reads no more than a member's stated size, and closes when dropped.
        for member in sorted(archive.infolist(), key=lambda member: natural(member.filename)):
            inside = PurePath(f"{path}/{member.filename}")
            if not member.is_dir() and _is_table(inside, (), "archive"):
                yield File(inside, member.file_size, partial(archive.read, member))
    else:
        yield File(path, path.stat().st_size, path.read_bytes)
