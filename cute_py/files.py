"""Writing files so that no reader ever sees a part of one, even if the writer is killed."""

import os
from collections.abc import Mapping
from pathlib import Path

_KEPT_OF_STEM = 64  # A cache key's length. More could make a draft's name too long for the disk.


def write_atomically(contents: Mapping[Path, bytes], mode: int = 0o666) -> None:
    """Write a draft of every file before replacing any, so a full disk leaves the old ones be."""
    drafts = {
        path: path.with_name(f"{path.stem[:_KEPT_OF_STEM]}.{os.urandom(8).hex()}.draft")
        for path in contents
    }
    try:
        for path, draft in drafts.items():
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(contents[path])
        for path, draft in drafts.items():
            os.replace(draft, path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
