"""Writing to a new place in an object store."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from ..sources.transport import Unavailable
from ..sources.urls import Url, parse_url
from ..waiting import pause

# S3 takes at most 10,000 parts, so this allows an object of 335 GB.
_PART_BYTES = 32 << 20
_PARTS_IN_FLIGHT = 4


class Destination:
    """An object, or a folder of objects, that is to be written."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None = None) -> None:
        self._url = parse_url(url)
        self.name = str(self._url)
        if self._url.is_web:
            raise ValueError(f"{self.name} cannot be written; give an s3://, gs:// or az:// URL")
        from ..sources.stores import StoreFolder  # obstore is optional

        self._folder = StoreFolder(self._url, storage_options or {})
        # obstore retries each part of an upload itself.
        usual = {"max_retries": self._folder.patience.retries}
        self._retries = (storage_options or {}).get("retry_config", usual)

    def check_new(self) -> None:
        if any(self._folder.listing()) or self._is_object():
            raise CheckpointError(
                f"{self.name} already exists. A remote destination must be new, as a store cannot "
                "replace several objects at once; choose another URL."
            )

    def _is_object(self) -> bool:
        if not self._url.path or self._url.path.endswith("/"):
            return False
        try:
            self._folder.open(self._url)
        except Unavailable as error:
            if error.status != 404:
                raise
            return False
        return True

    def upload(self, name: str | None, path: Path) -> None:
        """The object appears only when it is whole. Errors of the local file pass through."""
        errors: list[Exception] = []

        def chunks() -> Iterator[bytes]:
            try:
                with path.open("rb") as file:
                    while chunk := file.read(_PART_BYTES):
                        pause()
                        yield chunk
            except Exception as error:  # obstore would wrap it
                errors.append(error)
                raise

        def put(_: object) -> None:
            content = path.read_bytes() if is_small else chunks()
            store = self._folder.connect(retry_config=self._retries)
            store.put(url.path, content, chunk_size=_PART_BYTES, max_concurrency=_PARTS_IN_FLIGHT)

        url, is_small = self._at(name), path.stat().st_size <= _PART_BYTES
        try:
            self._folder.call(url, "written", put, once=True)
        except CheckpointError:
            if not errors:
                raise
        if errors:
            raise errors[0]

    def remove(self, names: Iterable[str | None]) -> None:
        """Cleans up after a failure, as far as the store allows."""
        with suppress(CheckpointError):
            for url in map(self._at, names):
                self._folder.call(url, "removed", methodcaller("delete", url.path), once=True)

    def _at(self, name: str | None) -> Url:
        return self._url if name is None else self._url.child(name)
