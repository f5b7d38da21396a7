"""Zip archives, read in place: PyTorch's, Keras's and NumPy's."""

import struct
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import CheckpointError, format_bytes, quote
from ..sources import read_bytes
from .checks import MOST_HEADER_BYTES, check_inflation, corrupt, over_limit, parsing
from .ranges import RangeStream, read_scattered
from .regions import Region

ZIP_MAGIC = b"PK\x03\x04"

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its magic, and the lengths of its name and extra field
_BLOCK_BYTES = 4 << 20
_INPUT_BYTES = 32 << 10  # a mark keeps the input that was left over, so it is fed in small pieces
_KEPT_BLOCKS = 4


@dataclass(frozen=True)
class Member:
    name: str
    data: Region
    crc: int

    def read(self) -> bytes:
        """All of a member that describes the tensors, checked against its CRC."""
        if self.data.size > MOST_HEADER_BYTES:
            what = f"its member {quote(self.name)}, at {format_bytes(self.data.size)},"
            raise over_limit(self.data.file, what, "100 MB")
        content = self.data.read()
        self.check([content])
        return content

    def check(self, pieces: Iterable[bytes]) -> None:
        # torch.serialization.set_crc32_options(False) leaves zeros.
        if self.crc:
            crc = 0
            for piece in pieces:
                crc = zlib.crc32(piece, crc)
            if crc != self.crc:
                raise corrupt(self.data.file, f"{quote(self.name)} fails its CRC check")


def verify_members(members: Iterable[Member]) -> None:
    for member in members:
        member.data.file.prepare()
        member.check(member.data.pieces())


def read_members(archive: Region) -> dict[str, Member]:
    file = archive.file
    stream = RangeStream(archive.source, archive.offset, archive.size)
    with (
        parsing(file, "it is cut short, or is not a zip archive"),
        zipfile.ZipFile(stream) as opened,
    ):
        entries = [entry for entry in opened.infolist() if not entry.filename.endswith("/")]
    entries.sort(key=lambda entry: entry.header_offset)
    check_inflation(file, sum(e.file_size for e in entries if e.compress_type), "its members")
    if entries and not 0 <= entries[0].header_offset <= entries[-1].header_offset < archive.size:
        raise corrupt(file, "a member of its archive is out of range")

    # Only a member's own header tells where its data starts: writers pad it as they please.
    ranges = [(archive.offset + entry.header_offset, _LOCAL_HEADER.size) for entry in entries]
    headers = read_scattered(archive.source, ranges)
    members: dict[str, Member] = {}
    recent: _Blocks = {}
    end = 0
    for entry, header in zip(entries, headers, strict=True):
        name = entry.filename
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        if magic != ZIP_MAGIC or entry.header_offset < end or name in members:
            raise corrupt(file, f"its member {quote(name)} is misplaced or repeated")
        start = entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        data, end = archive.part(start, entry.compress_size, name), start + entry.compress_size
        if entry.flag_bits & 1 or entry.compress_type not in (0, zipfile.ZIP_DEFLATED):
            raise CheckpointError(
                f"{quote(name)} in {file.name} is encrypted, or compressed with something other "
                "than deflate. Unpack the archive and zip it again, with `zip -0`."
            )
        if entry.compress_type:
            inflated = _Inflated(data, entry, recent)
            data = Region(file, inflated, 0, entry.file_size, data.position)
        elif entry.file_size != entry.compress_size:
            raise corrupt(file, f"its member {quote(name)} has two sizes")
        members[name] = Member(name, data, entry.CRC)
    return members


_Blocks = dict[tuple["_Inflated", int], bytes]


class _Mark(NamedTuple):
    """An inflation, paused at the start of a block."""

    inflater: Any  # None at the very start
    consumed: int
    crc: int


class _Inflated:
    """A deflated member as a File.

    Reads resume from the nearest mark, so tensors that share a member cost about one inflation
    between them, and the member is never held whole. There is no lock to be caught by a fork:
    threads that race only repeat each other's work.
    """

    def __init__(self, packed: Region, entry: zipfile.ZipInfo, recent: _Blocks) -> None:
        self.name, self.size = packed.file.name, entry.file_size
        self._packed, self._entry, self._recent = packed, entry, recent
        self._marks = {0: _Mark(None, 0, 0)}

    def prepare(self) -> "_Inflated":
        self._packed.file.prepare()
        return self

    def read_into(self, offset: int, buffer: memoryview) -> None:
        rest = buffer.cast("B")
        if not 0 <= offset <= self.size - len(rest):
            raise self._corrupt("is shorter than its contents claim")
        while rest:
            number, skip = divmod(offset, _BLOCK_BYTES)
            piece = memoryview(self._block(number))[skip : skip + len(rest)]
            rest[: len(piece)] = piece
            rest, offset = rest[len(piece) :], offset + len(piece)

    def _block(self, number: int) -> bytes:
        block = self._recent.pop((self, number), None)
        if block is None:
            for earlier in range(len(self._marks) - 1, number):
                self._inflate(earlier)
            block = self._inflate(number)
        self._recent[self, number] = block
        for stale in list(self._recent)[:-_KEPT_BLOCKS]:
            self._recent.pop(stale, None)
        return block

    def _inflate(self, number: int) -> bytes:
        paused, consumed, crc = self._marks[number]
        inflater = zlib.decompressobj(-zlib.MAX_WBITS) if paused is None else paused.copy()
        size = min(_BLOCK_BYTES, self.size - number * _BLOCK_BYTES)
        is_last = (number + 1) * _BLOCK_BYTES >= self.size
        # One byte more at the end, to find a member that is longer than it claims.
        pieces, wanted = [], size + is_last
        waiting = memoryview(b"")
        while wanted and not inflater.eof:
            if not waiting:
                source, count = self._packed.source, min(_BLOCK_BYTES, self._packed.size - consumed)
                waiting = memoryview(read_bytes(source, self._packed.offset + consumed, count))
            packed, waiting = waiting[:_INPUT_BYTES], waiting[_INPUT_BYTES:]
            try:
                pieces.append(inflater.decompress(packed, wanted))
            except zlib.error as error:
                raise self._corrupt(f"cannot be inflated ({error})") from None
            consumed += len(packed) - len(inflater.unconsumed_tail)
            wanted -= len(pieces[-1])
            if not packed and not pieces[-1]:
                break
        block = b"".join(pieces)
        if len(block) != size:
            raise self._corrupt("does not inflate to the size that it claims")
        crc = zlib.crc32(block, crc)
        if is_last and crc != self._entry.CRC:
            raise self._corrupt("fails its CRC check")
        if not is_last:
            self._marks.setdefault(number + 1, _Mark(inflater, consumed, crc))
        return block

    def _corrupt(self, cause: str) -> CheckpointError:
        return corrupt(self._packed.file, f"its member {quote(self._entry.filename)} {cause}")
