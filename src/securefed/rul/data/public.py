"""Where a public data set lies: in a folder that the user names, or in the cache after one download."""

import hashlib
import io
import os
from dataclasses import dataclass
from pathlib import Path

from securefed.errors import InputError
from securefed.files import write_atomically

TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class PublicData:
    """A data set in one `file`, with its hexadecimal `sha256` and the `urls` that serve it."""

    folder: str  # its name under $SECUREFED_DATA and in the cache
    file: str
    sha256: str
    urls: tuple[str, ...]

    def locate(self, given: Path | None) -> Path:
        """The data set's file if it is there, else the folder that should hold its unpacked contents."""
        if given is None:
            root = os.environ.get("SECUREFED_DATA")
            if not root or not (Path(root) / self.folder).is_dir():
                return self._download()
            given = Path(root)
        if not given.exists():
            raise InputError(f"{given}: no such file or folder")
        if (given / self.folder).is_dir():
            given = given / self.folder
        return given / self.file if (given / self.file).is_file() else given

    def _download(self) -> Path:
        import pooch

        cache = Path(pooch.os_cache("securefed")) / self.folder
        kept, cause = cache / self.file, "no address"
        if kept.is_file() and pooch.file_hash(kept) == self.sha256:
            return kept
        for url in self.urls:  # not through pooch.retrieve, which prints
            content = io.BytesIO()
            try:
                pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)(url, content, None)
                if hashlib.sha256(content.getvalue()).hexdigest() == self.sha256:
                    write_atomically(kept, content.getvalue())
                    return kept
                cause = "its checksum is wrong"
            except OSError as error:
                cause = type(error).__name__
        raise InputError(
            f"could not download {self.file} ({cause}): fetch {self.urls[0]} and put it in {cache}, "
            "or name its folder with --data"
        )
