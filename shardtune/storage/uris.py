"""What run folders and checkpoints at a `pyarrow.fs` URI have in common."""

import re

from shardtune.common.files import PathLike

OBJECT_STORES = ("s3", "gcs", "abfs")
"""These need no folders. Making one reads the bucket, which credentials for a prefix may not."""


def is_uri(location: PathLike) -> bool:
    return isinstance(location, str) and bool(re.match(r"[a-zA-Z][\w+.-]*://", location))


def without_password(text: str) -> str:
    return re.sub(r"://[^\s:@/]*:[^\s@]*@", "://", text)
