"""A Keras model's config and assets, on their way through other formats.

They keep the names that they have in a .keras archive: as keys of the metadata, which is how
`open` shows them, and as files in a folder, which is how Keras saves a model unzipped.
"""

import base64
import binascii
import json

from ..catalog import Catalog
from ..errors import quote
from ..formats.checks import corrupt
from ..formats.index import check_inside
from ..formats.keras import ASSETS, BINARY_PREFIX, CONFIG, METADATA, is_member
from ..formats.regions import Region
from ..sources import LocalFolder, Location


def find(location: Location, catalog: Catalog) -> dict[str, bytes]:
    """Empty unless the source has a Keras config. A folder's files win, as they can be edited."""
    members = _in_metadata(catalog)
    if location.entry is None and not catalog.files[0].file.name.endswith(".keras"):
        members |= _in_folder(location)
    return members


def _in_metadata(catalog: Catalog) -> dict[str, bytes]:
    found = next((f for f in catalog.files if _is_config(f.metadata.get(CONFIG, ""))), None)
    if found is None:
        return {}
    members = {}
    for key in filter(is_member, found.metadata):
        name, text = key.removeprefix(BINARY_PREFIX), found.metadata[key]
        check_inside(found.file, name)
        try:
            members[name] = text.encode() if name == key else base64.b64decode(text, validate=True)
        except binascii.Error:
            raise corrupt(found.file, f"its metadata {quote(key)} is not base64") from None
    return members


def _in_folder(location: Location) -> dict[str, bytes]:
    folder = location.folder
    names = [name for name in folder.names() if name in (CONFIG, METADATA)]
    if CONFIG not in names or not _is_config(Region.whole(folder.file(CONFIG)).read()):
        return {}
    if isinstance(folder, LocalFolder):
        names += folder.names_under(ASSETS)
    return {name: bytes(Region.whole(folder.file(name)).read()) for name in names}


def _is_config(text: str | bytes) -> bool:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(config, dict) and {"class_name", "config"} <= config.keys()
