import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import weight_loader as wl
from tests.support import layers, write_file, write_shards
from weight_loader.plan.reads import SPAN, plan_reads


@pytest.mark.parametrize("seed", range(20))
def test_reads_are_ordered_bounded_aligned_and_cover_each_wanted_byte_once(seed):
    random, count, limit = np.random.default_rng(seed), 40, 4096
    row_bytes = 8 * random.integers(0, [3, 40, 1500][seed % 3], count)
    stride = row_bytes + 8 * random.choice([0, 1, 100, 50_000], count)
    file, offset = random.integers(0, 3, count), random.integers(0, 30_000, count)
    spans = np.array([file, offset, random.integers(1, 6, count), row_bytes, stride])
    records = np.zeros(count, SPAN)
    for field, column in zip(SPAN.names, [*spans, np.arange(count)], strict=False):
        records[field] = column
    plan = plan_reads([None] * 3, records, limit)

    starts = plan.reads[["file", "offset"]].tolist()
    assert starts == sorted(starts)
    delivered = [np.full(rows * size, -1) for rows, size in zip(spans[2], row_bytes, strict=True)]
    for read in plan.reads:
        end = read["offset"] + read["length"]
        assert 0 < read["length"] <= limit
        assert read["aligned_offset"] % 4096 == read["aligned_length"] % 4096 == 0
        assert 0 <= read["offset"] - read["aligned_offset"] < 4096
        assert 0 <= read["aligned_offset"] + read["aligned_length"] - end < 4096
        for segment in plan.segments[read["first_segment"] : read["end_segment"]]:
            wanted = offsets(*segment[["offset", "rows", "row_bytes", "stride"]].tolist())
            assert file[segment["tensor"]] == read["file"]
            assert read["offset"] <= wanted[0] and wanted[-1] < end
            place = delivered[segment["tensor"]][segment["position"] :][: len(wanted)]
            assert (place == -1).all()
            place[:] = wanted
    for span, found in zip(spans.T, delivered, strict=True):
        assert np.array_equal(found, offsets(*span[1:]))


def offsets(offset, rows, row_bytes, stride):
    return (offset + stride * np.arange(rows)[:, None] + np.arange(row_bytes)).ravel()


def test_neighbours_share_a_read_and_large_tensors_are_split(tmp_path):
    assert wl.open(write_shards(tmp_path, layers(100), 3)).plan().read_count == 3
    large = write_file(tmp_path / "large.safetensors", {"w": torch.zeros(5 << 20)})
    plan = wl.open(large).plan(dtype=torch.float16)
    assert (plan.read_count, plan.read_bytes, plan.output_bytes) == (5, 20 << 20, 10 << 20)


def test_only_the_selection_is_read(tmp_path):
    checkpoint = wl.open(write_shards(tmp_path, layers(12, 512)))
    size = 2 * (512 * 512 + 512)
    assert checkpoint.plan("layers.1").read_bytes == size
    assert size < checkpoint.plan("layers.1", io="direct").read_bytes < size + 8192
    assert checkpoint.plan([]).read_count == 0


def test_rows_read_only_themselves_and_columns_are_not_read_row_by_row(tmp_path):
    tensors = {"w": torch.zeros(2048, 1024), "experts": torch.zeros(4, 512, 512)}
    checkpoint = wl.open(write_file(tmp_path / "m.safetensors", tensors))
    rows = checkpoint.plan("w", slices={"w": (slice(100, 200),)})
    assert (rows.read_count, rows.read_bytes) == (1, 100 * 4096)
    assert checkpoint.plan("w", slices={"w": (slice(None), slice(0, 256))}).read_count == 2
    experts = checkpoint.plan("experts", slices={"experts": (slice(None), slice(0, 128))})
    assert (experts.read_count, experts.read_bytes) == (4, 4 * 128 * 2048)


def save_as(kind, folder):
    values = {
        "a": torch.arange(300_000.0).view(500, 600),
        "b": torch.arange(200_000).view(400, 500),
    }
    arrays = {name: tensor.numpy() for name, tensor in values.items()}
    if kind == "safetensors":
        return write_shards(folder, values)
    if kind in ("torch", "transposed", "interleaved"):
        columns = {f"c{n}": column for n, column in enumerate(values["a"].T)}
        saved = {"torch": values, "transposed": {"a": values["a"].T}, "interleaved": columns}
        torch.save(saved[kind], folder / "m.pt")
        return folder / "m.pt"
    if kind == "dcp":
        with pytest.warns(UserWarning, match="single process"):
            pytest.importorskip("torch.distributed.checkpoint").save(values, checkpoint_id=folder)
        return folder
    if kind == "deflated":
        with (
            zipfile.ZipFile(save_as("torch", folder)) as stored,
            zipfile.ZipFile(folder / "deflated.pt", "w", zipfile.ZIP_DEFLATED) as deflated,
        ):
            for name in stored.namelist():
                deflated.writestr(name, stored.read(name))
        return folder / "deflated.pt"
    with pytest.importorskip("h5py").File(folder / "m.weights.h5", "w") as file:
        for name, array in arrays.items():
            data = array.astype(array.dtype.newbyteorder()) if kind == "big-endian" else array
            file.create_dataset(name, data=data, compression="gzip" if kind == "gzip" else None)
    return folder / "m.weights.h5"


KINDS = ["safetensors", "torch", "transposed", "interleaved", "deflated", "dcp", "hdf5"]


@pytest.mark.resources
@pytest.mark.parametrize("kind", [*KINDS, "big-endian", "gzip"])
@pytest.mark.parametrize("part", [None, (slice(3, 300, 2),), (..., slice(10, 200))])
def test_a_plans_bytes_are_those_that_the_system_reads(tmp_path, kind, part, monkeypatch):
    checkpoint = wl.open(source := save_as(kind, tmp_path))
    options = {"slices": lambda _: part, "io": "buffered", "dtype": torch.float64}
    wl.load(source, **options)  # so that nothing is imported later
    monkeypatch.setattr("weight_loader.devices.host.available_memory", lambda: None)

    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    before = bytes_read()
    checkpoint.load(**options)
    extra = bytes_read() - before - checkpoint.plan(**options).read_bytes
    # That counter's own text is read too. So is HDF5's index of each compressed tensor's chunks.
    assert 0 <= extra <= (4 << 16 if kind == "gzip" else 512)


def test_a_cached_load_with_a_cast_passes_through_few_files(tmp_path):
    checkpoint, seen = wl.open(write_shards(tmp_path, layers())), set()
    sys.setprofile(lambda frame, *_: seen.add(Path(frame.f_code.co_filename)))
    try:
        checkpoint.load(dtype=torch.float16)
    finally:
        sys.setprofile(None)
    ours = sorted(path.name for path in seen if Path(wl.__file__).parent in path.parents)
    assert "load_plan.py" in ours and len(ours) <= 13, ours
