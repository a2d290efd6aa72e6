"""Replaces a file in one step, so that a crash or a full disk leaves the old one whole."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def checked_path(path: str | os.PathLike[str]) -> Path:
    """The file that the path means now. A link is followed, as writing to it would do."""
    real = Path(os.fsdecode(path)).resolve()
    if not real.parent.is_dir():
        raise FileNotFoundError(f"cannot save {real}: its folder does not exist")
    if real.exists() and not real.is_file():
        raise ValueError(f"cannot save {real}: it is a folder or a device")
    return real


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Gives a new file, which takes the path's place if the context ends without an error."""
    temporary = f".{secrets.token_hex(8)}.tmp"
    nameless = getattr(os, "O_TMPFILE", 0o20000000 | os.O_DIRECTORY)  # Conda's Python lacks it.
    with contextlib.ExitStack() as stack:
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, folder)
        stack.callback(path.with_name(temporary).unlink, missing_ok=True)
        try:  # A file without a name is gone even if the process is killed.
            descriptor = os.open(".", nameless | os.O_WRONLY, 0o666, dir_fd=folder)
            is_named = False
        except OSError:  # Some file systems, such as NFS, have no such files.
            flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
            descriptor, is_named = os.open(temporary, flags, 0o666, dir_fd=folder), True
        with os.fdopen(descriptor, "wb") as file:
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, stat.S_IMODE(path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(descriptor)
            if not is_named:
                os.link(f"/proc/self/fd/{descriptor}", temporary, dst_dir_fd=folder)
        os.replace(temporary, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        with contextlib.suppress(OSError):  # Not every file system can flush a folder.
            os.fsync(folder)
