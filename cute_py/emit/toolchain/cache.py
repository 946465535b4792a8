"""A disk cache of compiler output, shared by all of one user's processes.

It is only ever an optimisation: whatever goes wrong with it reads as a miss. Entries appear by an
atomic rename and are never changed, so no locks are needed.
"""

import contextlib
import hashlib
import os
import re
import stat
import struct
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from cute_py.files import write_atomically

MAX_BYTES = 512 * 2**20

_FORMAT = b"cute_py cache 1\n"
_LENGTH = struct.Struct("<Q")
_HEADER_BYTES = len(_FORMAT) + hashlib.sha256().digest_size
# The directory may hold other things, so only entries and their abandoned drafts are evicted.
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(entry|\w+\.draft)")


def directory() -> Path | None:
    """Return where entries are kept, or None if the cache is switched off or has no home."""
    if os.environ.get("CUTE_PY_NO_CACHE", "") not in ("", "0"):
        return None
    try:
        if chosen := os.environ.get("CUTE_PY_CACHE_DIR"):
            return Path(chosen).expanduser()
        home = Path(os.environ.get("XDG_CACHE_HOME", ""))  # Its standard ignores a relative one.
        return (home if home.is_absolute() else Path.home() / ".cache") / "cute_py"
    except RuntimeError:  # The user has no home directory.
        return None


def make_key(*inputs: str) -> str:
    """Return the name of the entry that depends on exactly these inputs."""
    return hashlib.sha256(_FORMAT + _join(text.encode() for text in inputs)).hexdigest()


def load(key: str) -> list[bytes] | None:
    """Return the parts stored under `key`, or None if they are missing or cannot be trusted."""
    folder = directory()
    if folder is None:
        return None
    if reason := refusal(folder):
        # From one place, so that it is shown once.
        warnings.warn(f"compiled kernels are not cached: {reason}", RuntimeWarning, stacklevel=1)
        return None
    path = folder / f"{key}.entry"
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            header = file.read(_HEADER_BYTES)
            payload = file.read()
    except OSError:
        return None
    if header != _header(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by this time.
    return _split(payload)


def store(key: str, parts: Sequence[bytes]) -> None:
    """Keep `parts` under `key` if the disk allows, and evict what was used least recently."""
    folder = directory()
    if folder is None:
        return
    payload = _join(parts)
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not refusal(folder):
            write_atomically({folder / f"{key}.entry": _header(key, payload) + payload}, 0o600)
            _evict(folder)


def refusal(folder: Path) -> str:
    """Return why `folder` must not be used and what to do, or "" if nothing is known against it."""
    with contextlib.suppress(OSError):
        status = folder.stat()
        if stat.S_ISDIR(status.st_mode) and not _is_private(status):
            return (
                f"another user owns {folder} or can write to it. Run `chmod 700` on it, "
                "or set CUTE_PY_CACHE_DIR to a directory of your own."
            )
    return ""


def listing(folder: Path) -> list[tuple[int, int, Path]]:
    """Return the time of last use, the size and the path of our files, of whichever format."""
    files = []
    for path in folder.glob("*"):
        if _OUR_FILES.fullmatch(path.name):
            with contextlib.suppress(OSError):  # Another process may be evicting it.
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
    return files


def _is_private(status: os.stat_result) -> bool:
    """Whether nobody else could have written a file, which matters since it holds code to run."""
    if os.name != "posix":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _header(key: str, payload: bytes) -> bytes:
    # The checksum covers the key, so that a sound entry under another's name is a miss too.
    return _FORMAT + hashlib.sha256(key.encode() + payload).digest()


def _join(parts: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(part)) + part for part in parts)


def _split(payload: bytes) -> list[bytes]:
    parts = []
    end = 0
    while end < len(payload):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(payload, end)[0]
        parts.append(payload[start:end])
    return parts


def _evict(folder: Path) -> None:
    kept_bytes = 0
    for _, size, path in sorted(listing(folder), reverse=True):
        kept_bytes += size
        if kept_bytes > MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
