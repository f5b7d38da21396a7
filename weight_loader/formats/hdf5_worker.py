"""Runs the HDF5 library, which a corrupt file can crash or hang, in processes of its own.

This is a script, and imports nothing of the package: torch would take seconds. It forks a worker
for each connection, and exits once none has come for a moment. A worker opens no file. It asks its
caller for ranges of bytes, and ends with one answer. Each message is a line of JSON.
"""

import json
import math
import os
import resource
import signal
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from io import BufferedRWPair, RawIOBase
from typing import Any

_IDLE_SECONDS = 2
# Of CPU time, for each group or dataset. A worker that takes longer is going round in a loop.
_STEP_SECONDS = 10
_DECODED_BYTES_PER_SECOND = 1e6
# What a legacy .h5 file keeps in place of an archive's config.json and metadata.json.
_ATTRIBUTES = ("model_config", "training_config", "keras_version", "backend")
_HEAP_RECORD = struct.Struct("<H6xQ")  # a number and a size
_CREDENTIALS = struct.Struct("iII")  # a process, its user and its group


def send(channel: BufferedRWPair, *message: Any) -> None:
    channel.write(json.dumps(message).encode() + b"\n")
    channel.flush()


def is_own_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions, so each end checks the other."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.geteuid())


class _Refused(Exception):
    """Its arguments are the answer."""


class _CallersFile(RawIOBase):
    def __init__(self, channel: BufferedRWPair, size: int, has_strings: bool) -> None:
        self._channel, self._size, self._has_strings = channel, size, has_strings
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, view = self._position, memoryview(buffer).cast("B")
        count = self._fetch(start, view)
        if self._has_strings and bytes(view[:4]) == b"GCOL":
            self._check_heap(start)
        self._position += count
        return count

    def _fetch(self, start: int, view: memoryview) -> int:
        if (count := min(len(view), self._size - start)) <= 0:
            return 0
        send(self._channel, "read", start, count)
        if self._channel.readinto(view[:count]) < count:
            raise EOFError
        return count

    def _check_heap(self, start: int) -> None:
        """One wrong size in a heap of strings would make HDF5 loop until its time is up."""

        def record(at: int) -> tuple[int, int]:
            self._fetch(start + at, data := memoryview(bytearray(_HEAP_RECORD.size)))
            return _HEAP_RECORD.unpack(data)

        at, (_, end) = _HEAP_RECORD.size, record(0)
        while at + _HEAP_RECORD.size <= end:
            number, size = record(at)
            # Number 0 is the free space, whose size counts its own record.
            step = _HEAP_RECORD.size + -(-size // 8) * 8 if number else size
            if not _HEAP_RECORD.size <= step <= end - at:
                raise ValueError("a heap of strings is damaged")
            at += step


def _allow(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _text(h5py: Any, holder: Any, key: str) -> str | None:
    if key not in holder.attrs:
        return None
    attribute = holder.attrs.get_id(key)
    if attribute.shape != () or h5py.check_string_dtype(attribute.dtype) is None:
        return None
    value = holder.attrs[key]
    raw = value if isinstance(value, bytes) else value.encode(errors="surrogateescape")
    return raw.decode(errors="backslashreplace")


def _datasets(h5py: Any, root: Any, limits: list[int]) -> Iterator[tuple[str, Any]]:
    most_levels, most_members, most_characters = limits
    waiting, seen, count, length = [("", root["/"])], set(), 0, 0
    while waiting:
        path, group = waiting.pop()
        if group.id in seen:
            raise _Refused("twice", path)
        if path.count("/") > most_levels:
            raise _Refused("deep", path)
        seen.add(group.id)
        keys: list[bytes] = []
        # Anything but None stops it: a corrupt table of links can go round for ever.
        group.id.links.iterate(
            lambda key, keys=keys: keys.append(key) or len(keys) > most_members or None
        )
        if len(set(keys)) < len(keys) or any(b"/" in key or key == b"." for key in keys):
            raise _Refused("names", "/" + path)
        for key in keys:
            _allow(_STEP_SECONDS)
            name = path + key.decode()
            count, length = count + 1, length + len(name)
            if count > most_members or length > most_characters:
                raise _Refused("many", name)
            if group.id.links.get_info(key).type != h5py.h5l.TYPE_HARD:
                raise _Refused("link", name)
            member = group[key]
            if isinstance(member, h5py.Group):
                waiting.append((name + "/", member))
            elif isinstance(member, h5py.Dataset):
                # Before anything else is asked of it: even a shape can be in the other file.
                if member.is_virtual or member.id.get_create_plist().get_external_count():
                    raise _Refused("elsewhere", name)
                yield name, member


def _describe(h5py: Any, name: str, dataset: Any) -> dict[str, Any]:
    """The fields of hdf5.Dataset."""
    stored = dataset.dtype
    is_pair = stored == "V2"
    fields = {"name": name, "code": stored.str, "shape": dataset.shape, "is_pair": is_pair}
    if dataset.shape is None or not (is_pair or stored.kind in "biufc"):
        return fields
    # HDF5 has types, such as 12-bit integers, that h5py converts to the nearest of NumPy's.
    is_usual = is_pair or dataset.id.get_type() == h5py.h5t.py_create(stored, logical=True)
    # A dataset that was never written has no storage, and may yet have an offset.
    size, properties = dataset.id.get_storage_size(), dataset.id.get_create_plist()
    return fields | {
        "stated": _text(h5py, dataset, "dtype") if is_pair else None,
        "offset": dataset.id.get_offset() if is_usual and size else None,
        "size": size,
        "filters": [properties.get_filter(n)[0] for n in range(properties.get_nfilters())],
        "chunk_bytes": math.prod(dataset.chunks or (0,)) * stored.itemsize,
    }


def _answer(h5py: Any, channel: BufferedRWPair, size: int, task: str, argument: Any) -> None:
    import numpy as np

    with h5py.File(_CallersFile(channel, size, has_strings=task == "list"), "r") as root:
        if task == "list":
            texts = {key: _text(h5py, root, key) for key in _ATTRIBUTES}
            found = [_describe(h5py, *pair) for pair in _datasets(h5py, root, argument)]
            _allow(0)
            send(channel, "done", {k: text for k, text in texts.items() if text is not None}, found)
        else:
            dataset = root[argument]
            _allow(_STEP_SECONDS + dataset.nbytes / _DECODED_BYTES_PER_SECOND)
            dataset.read_direct(array := np.zeros(dataset.shape, dataset.dtype.newbyteorder("=")))
            send(channel, "done")
            channel.write(array.reshape(-1).view(np.uint8).data)


def _work(h5py: Any, connection: socket.socket) -> None:
    with connection.makefile("rwb") as channel:
        _allow(_STEP_SECONDS)
        connection.sendall(b"\n")  # tells a crash from a server that had just exited
        try:
            _answer(h5py, channel, *json.loads(channel.readline()))
        except _Refused as refusal:
            send(channel, *refusal.args)
        except Exception as error:  # those of a corrupt file are of any type at all
            send(channel, "invalid", str(error) or type(error).__name__)


def _serve(listener: socket.socket) -> None:
    h5py = import_module("h5py")
    if os.fork():  # the caller sees that the import worked, and has no child to wait for later
        os._exit(0)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that workers leave no zombies
    listener.settimeout(_IDLE_SECONDS)
    with suppress(TimeoutError):
        while True:
            with listener.accept()[0] as connection:
                if is_own_user(connection) and not os.fork():
                    try:
                        listener.close()
                        _work(h5py, connection)
                    finally:
                        os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
