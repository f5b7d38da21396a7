"""ModelSpec's hash: the SHA-256 of all that follows a safetensors file's header."""

import hashlib

from ..catalog import FileCatalog
from ..errors import CheckpointError, quote
from ..formats.regions import Region
from ..formats.safetensors import data_offset
from ..modelspec import _HASH_KEY as HASH_KEY

__all__ = ["HASH_KEY", "check_hash"]


def check_hash(found: FileCatalog) -> bool:
    """True if the file's data has the hash that it states, and False if it states none."""
    if (stated := found.metadata.get(HASH_KEY)) is None:
        return False
    file, digest = found.file.prepare(), hashlib.sha256()
    start = data_offset(file)
    for piece in Region.whole(file).part(start, file.size - start, "its data").pieces():
        digest.update(piece)
    if stated.lower().removeprefix("0x") != digest.hexdigest():
        raise CheckpointError(
            f"{found.file.name} states the hash {quote(stated)} as its {HASH_KEY}, but its data "
            f"has 0x{digest.hexdigest()}. It is corrupt, or was changed by a tool that kept the "
            "old hash; fetch or write it again."
        )
    return True
