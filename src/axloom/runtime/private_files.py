"""Files that only this user can have written."""

from __future__ import annotations

import os
import stat
import tempfile
from pathlib import Path

# Opening a pipe would otherwise wait for a writer.
_READING = os.O_RDONLY | sum(getattr(os, n, 0) for n in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


def private_folder(wanted: Path) -> Path:
    """`wanted`, or a folder inside it if it is shared. Raises `OSError` if neither will do."""
    wanted.mkdir(mode=0o700, parents=True, exist_ok=True)
    if _is_private(wanted.stat()):
        return wanted
    own = wanted / f"axloom-user-{os.geteuid()}"
    own.mkdir(mode=0o700, exist_ok=True)
    if own.is_symlink() or not _is_private(own.lstat()):
        raise PermissionError(f"another user could write to {own}")
    return own


def read_private(path: Path) -> bytes:
    """It is the open file that is checked, so swapping one in after the check gains nothing."""
    with open(path, "rb", opener=lambda name, _: os.open(name, _READING)) as file:
        status = os.fstat(file.fileno())
        if not (stat.S_ISREG(status.st_mode) and _is_private(status)):
            raise PermissionError(f"another user could have written {path}")
        return file.read()


def write_private(path: Path, contents: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    descriptor, partial = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    if os.name != "posix":  # Windows reports neither owners nor these bits.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
