"""TensorFlow's index. A block is mutated first and its CRC computed after, to get past it."""

import math

import weight_loader as wl
from tests.fuzz.engine import Target, load_all
from weight_loader.formats.tensorflow_index import masked_crc, messages, slice_key

_DATA = bytes(range(256))
_NEEDS = ("cramjam", "google_crc32c", "google.protobuf")


def _varints(*numbers):
    data = bytearray()
    for number in numbers:
        while number >= 0x80:
            data.append(number & 0x7F | 0x80)
            number >>= 7
        data.append(number)
    return bytes(data)


def entry(name, shape, parts=(), **fields):
    """The table's rows for a float32 tensor. Each part gives a start and a length for each axis."""

    def row(shape, **given):
        size, dims = 4 * math.prod(shape), {"dim": [{"size": length} for length in shape]}
        usual = {"dtype": 1, "shape": dims, "size": size, "crc32c": masked_crc([_DATA[:size]])}
        return messages()["Entry"](**usual | given).SerializeToString()

    slices = [{"extent": [{"start": at, "length": n} for at, n in part]} for part in parts]
    rows = {slice_key(name.encode(), part): row([n for _, n in part]) for part in parts}
    return rows | {name.encode(): row(shape, slices=slices, **fields)}


def _block(rows):
    entries = (
        _varints(0, len(key), len(value)) + key + value for key, value in sorted(rows.items())
    )
    return b"".join(entries) + b"\0\0\0\0\1\0\0\0"


def _data_block(rows):
    """With its compression's number at the end."""
    return _block(rows | {b"": messages()["Header"](num_shards=1).SerializeToString()}) + b"\0"


def _table(block):
    def sealed(data):
        return data + masked_crc([data]).to_bytes(4, "little")

    index = _block({b"~": _varints(0, max(0, len(block) - 1))})
    footer = _varints(0, 0, len(block) + 4, len(index)).ljust(40, b"\0")
    return sealed(block) + sealed(index + b"\0") + footer + bytes.fromhex("57fb808b247547db")


def _write(folder, table):
    (folder / "input.data-00000-of-00001").write_bytes(_DATA)
    (folder / "input.index").write_bytes(table)
    return folder / "input.index"


def write_bundle(folder, rows):
    return _write(folder, _table(_data_block(rows)))


def _blocks(_):
    import cramjam

    grid = [[(0, 1), (0, 4)], [(1, 2), (0, 1)], [(1, 2), (1, 3)]]
    plain = _data_block(entry("a", (2, 3)) | entry("b", ()) | entry("c", (3, 4), grid))
    return [plain, plain, bytes(cramjam.snappy.compress_raw(plain[:-1])) + b"\1"]


def _run_table(data, folder):
    load_all(path := _write(folder, data))
    wl.open(path)._catalog.files[0].verify()


TARGETS = [
    Target("tensorflow", _blocks, lambda data, folder: _run_table(_table(data), folder), _NEEDS),
    Target("tensorflow-table", lambda f: list(map(_table, _blocks(f))), _run_table, _NEEDS),
]
