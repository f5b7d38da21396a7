"""Zip archives, read in place: PyTorch's, Keras's and NumPy's."""

import struct
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..errors import CheckpointError, format_bytes, quote
from .checks import MOST_HEADER_BYTES, check_inflation, corrupt, over_limit, parsing
from .ranges import RangeStream, read_scattered
from .regions import Region

ZIP_MAGIC = b"PK\x03\x04"

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its magic, and the lengths of its name and extra field
_BLOCK_BYTES = 1 << 20
_KEPT_BLOCKS = _KEPT_MEMBERS = 4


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
    cursors: dict[_Inflated, _Cursor] = {}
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
            inflated, ratio = _Inflated(data, entry, cursors), data.size / max(1, entry.file_size)
            data = Region(file, inflated, 0, entry.file_size, data.position, data.ratio * ratio)
        elif entry.file_size != entry.compress_size:
            raise corrupt(file, f"its member {quote(name)} has two sizes")
        members[name] = Member(name, data, entry.CRC)
    return members


def release(member: Member) -> None:
    """Frees what reading a deflated member out of order has kept."""
    if isinstance(source := member.data.source, _Inflated):
        source.cursors.pop(source, None)


@dataclass
class _Cursor:
    """How far a deflated member has been read, and its latest blocks."""

    reader: zipfile.ZipExtFile | None = None
    position: int = 0  # the number of the next block
    skipped: int = 0  # bytes that were inflated only to get past them
    blocks: dict[int, bytes] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class _Inflated:
    """A deflated member as a File.

    zipfile goes back by starting over. Once that has cost twice the member's size, all of its
    blocks are kept, so that reads in any order take linear time. There is no lock to be caught by
    a fork: a thread takes the cursor out to use it, and threads that race only repeat work.
    """

    packed: Region
    entry: zipfile.ZipInfo
    cursors: dict["_Inflated", _Cursor]  # of the archive's latest members

    @property
    def name(self) -> str:
        return self.packed.file.name

    @property
    def size(self) -> int:
        return self.entry.file_size

    def prepare(self) -> "_Inflated":
        self.packed.file.prepare()
        return self

    def read_into(self, offset: int, buffer: memoryview) -> None:
        rest, cursor = buffer.cast("B"), self.cursors.pop(self, None) or _Cursor()
        with parsing(
            self.packed.file, f"its member {quote(self.entry.filename)} cannot be inflated"
        ):
            while rest:
                number, skip = divmod(offset, _BLOCK_BYTES)
                if not (piece := memoryview(self._block(cursor, number))[skip : skip + len(rest)]):
                    raise ValueError("it is shorter than it claims")
                rest[: len(piece)] = piece
                rest, offset = rest[len(piece) :], offset + len(piece)
        self.cursors[self] = cursor
        for stale in list(self.cursors)[:-_KEPT_MEMBERS]:
            self.cursors.pop(stale, None)

    def _block(self, cursor: _Cursor, number: int) -> bytes:
        while number not in cursor.blocks:
            if cursor.reader is None or cursor.position > number:
                stream = RangeStream(self.packed.source, self.packed.offset, self.packed.size)
                cursor.reader, cursor.position = zipfile.ZipExtFile(stream, "r", self.entry), 0
            cursor.blocks[cursor.position] = cursor.reader.read(_BLOCK_BYTES)
            cursor.skipped += _BLOCK_BYTES if cursor.position < number else 0
            cursor.position += 1
            if cursor.skipped <= 2 * self.size and len(cursor.blocks) > _KEPT_BLOCKS:
                del cursor.blocks[next(iter(cursor.blocks))]
        return cursor.blocks[number]
