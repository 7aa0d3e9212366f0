"""Where results that are slow to get are kept between commands. It is never the user's home."""

import os
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    """Raises OSError if the folder cannot be used. Callers then compute the result again."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or tempfile.gettempdir())
    folder = root / f"shardtune-cache-{os.getuid()}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"'{folder}' belongs to another user")
    return folder
