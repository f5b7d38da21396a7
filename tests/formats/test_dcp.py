import os
import pickle
import shutil
import socket
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

import weight_loader as wl
from tests.formats.save_on_ranks import even_model, small_model, whole_tensors
from tests.sources.server import isolate, serving
from tests.support import assert_same, randn, random_bits, run_python
from weight_loader.formats import read_file
from weight_loader.sources import LocalFolder

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

KINDS = ["native", "split", "uncoordinated", "shards", "numbered"]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("dcp")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run_python(
        """
        import multiprocessing, os, pathlib, sys
        from tests.formats.save_on_ranks import main

        # Forked, so that torch is imported once.
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=main, args=[pathlib.Path(sys.argv[1])], daemon=True
            )
            for _ in range(4)
        ]
        for number, rank in enumerate(ranks):
            os.environ["RANK"] = str(number)
            rank.start()
        for rank in ranks:
            rank.join(120)
            assert rank.exitcode == 0
        """,
        root,
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        WORLD_SIZE="4",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
    )
    return root


@pytest.fixture
def copy(saves, tmp_path):
    return lambda kind: shutil.copytree(saves / kind, tmp_path / kind)


def torch_reads(folder):
    is_native = (folder / ".metadata").exists()
    reader = (dcp.FileSystemReader if is_native else dcp.HuggingFaceStorageReader)(str(folder))
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in reader.read_metadata().state_dict_metadata.items()
        if isinstance(entry, TensorStorageMetadata)
    }
    dcp.load(tensors, storage_reader=reader)
    return tensors


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def shard(rank, number=1, count=1):
    return f"shard-{rank:05}-model-{number:05}-of-{count:05}.safetensors"


@pytest.mark.parametrize("kind", KINDS)
def test_a_save_from_four_ranks_loads_whole(saves, kind, device):
    loaded = wl.load(saves / kind, device=device)
    assert_same(loaded, whole_tensors())
    if kind != "uncoordinated":  # torch reads that only on the ranks that saved it
        assert_same(loaded, torch_reads(saves / kind))


@pytest.mark.parametrize("kind", ["native", "shards"])
@pytest.mark.parametrize(
    "part",
    [
        (slice(0, 2),),
        (slice(2, 7),),
        (slice(1, None, 4), slice(1, None, 2)),
        (..., slice(2, 11, 3)),
        (slice(3, 3),),
    ],
)
def test_slices_need_not_follow_the_saved_chunks(saves, kind, part):
    expected = {name: t[part] if t.dim() else t for name, t in torch_reads(saves / kind).items()}
    assert_same(wl.load(saves / kind, slices=lambda info: part if info.shape else None), expected)


def test_a_slice_reads_only_its_own_bytes(saves):
    plan = wl.open(saves / "native").plan(names="rows", slices={"rows": slice(2, 7)})
    assert plan.read_bytes == whole_tensors()["rows"][2:7].nbytes


def test_an_fsdp2_save_from_three_ranks_loads_in_slices(saves):
    part = (slice(1, 6, 2),)
    expected = {n.removeprefix("app.model."): t for n, t in torch_reads(saves / "run").items()}
    loaded = wl.load(saves / "run", slices=lambda info: part if info.shape else None)
    assert_same(loaded, {name: t[part] if t.dim() else t for name, t in expected.items()})


@pytest.mark.parametrize("rank", range(4))
def test_a_dict_of_dtensors_is_gathered_on_each_rank(saves, rank):
    seen = torch.load(saves / f"gathered-{rank}.pt")
    assert_same(seen["whole"], whole_tensors())
    name = list(whole_tensors())[rank]
    assert_same(seen["own"], {name: whole_tensors()[name][rank:]})
    assert "'rows' changed after its dict was opened" in seen["stale"]


def test_a_training_run_gives_the_model_its_own_names(saves):
    expected = {n.removeprefix("app.model."): t for n, t in torch_reads(saves / "run").items()}
    assert_same(wl.load(saves / "run"), expected)
    model = small_model().apply(lambda m: m.to_empty(device="cpu", recurse=False))
    report = wl.open(saves / "run").load_into(model)
    assert_same(model.state_dict(), small_model().state_dict())
    assert sorted(report.unexpected) == sorted(name for name in expected if "app.optim." in name)
    assert report.unexpected


@pytest.mark.parametrize(
    ("saved", "names"),
    [
        ({"model": {"a.w": randn(2)}, "ema": [randn(2)]}, ["a.w", "ema.0"]),
        ({"model.a.w": randn(2)}, ["model.a.w"]),
        ({"model": {"w": randn(2)}, "w": randn(2)}, ["model.w", "w"]),
        ({"app": {"w": randn(2)}}, ["app.w"]),
    ],
)
def test_only_a_key_that_wraps_the_model_is_dropped(tmp_path, saved, names):
    dcp.save(saved, checkpoint_id=tmp_path)
    assert sorted(wl.open(tmp_path)) == names


def test_chunks_that_look_alike_keep_their_own_layouts(tmp_path):
    square = [randn(4, 4, seed=seed) for seed in range(4)]
    tensors = {"a": square[0], "b": square[1].T, "c": square[2], "d": square[3].T}
    tensors |= {"e": square[0].int(), "f": square[1].cfloat(), "g": (square[2] * 1j).conj()}
    tensors |= {"empty": torch.empty(0, 3), "fp8": random_bits((4, 4), torch.float8_e4m3fn)}
    tensors |= {"deep": randn(*[1] * 50, 2), "last": randn(2, 3, 4, 5).permute(0, 2, 3, 1)}
    dcp.save(tensors, checkpoint_id=tmp_path)
    assert_same(wl.load(tmp_path), tensors)


def test_one_archive_of_each_kind_is_parsed(tmp_path, monkeypatch):
    tensors = {f"w{number}": randn(3, 4 + number % 2, seed=number) for number in range(50)}
    dcp.save(tensors, checkpoint_id=tmp_path)
    opened, real = [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda stream: opened.append(1) or real(stream))
    assert_same(wl.load(tmp_path), tensors)
    assert len(opened) == 2


@pytest.mark.parametrize("entry", ["native/.metadata", "native/__1_0.distcp"])
def test_one_file_stands_for_the_whole_checkpoint(saves, entry):
    assert_same(wl.load(saves / entry), whole_tensors())


def test_a_trainers_own_file_is_not_taken_for_the_model(copy):
    torch.save({"rng": torch.zeros(2)}, (folder := copy("native")) / "meta.pt")
    torch.save({"rng": torch.zeros(2)}, folder / "loader.bin")
    assert_same(wl.load(folder), whole_tensors())


def test_a_folder_loads_over_http(saves, tmp_path, monkeypatch):
    pytest.importorskip("urllib3")
    isolate(monkeypatch, tmp_path)
    with serving(saves) as server:
        assert_same(wl.load(f"{server.url}/native"), whole_tensors())


@pytest.mark.parametrize("rank", [1, 2])
def test_a_ranks_shard_does_not_open_alone(saves, rank):
    with pytest.raises(wl.CheckpointError, match=f"{shard(rank)} holds one rank's chunks"):
        wl.open(saves / "shards" / shard(rank))


def test_a_renamed_shard_does_not_pass_for_a_model(saves, tmp_path):
    shutil.copy(saves / "shards" / shard(2), tmp_path / "model.safetensors")
    for opening in (wl.open, wl.CkptDatabase):
        with pytest.raises(wl.CheckpointError, match="one rank's chunks"):
            opening(tmp_path)
    shutil.copy(saves / "shards" / shard(1), tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="only the first rank's chunks"):
        wl.open(tmp_path)


def test_safetensors_from_one_process_load(tmp_path):
    tensors = whole_tensors()
    dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "plain")))
    assert_same(wl.load(tmp_path / "plain"), tensors)
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "rank"), save_distributed=True)
    dcp.save(tensors, storage_writer=writer)
    with pytest.warns(UserWarning, match=r"files of 1 rank"):
        assert_same(wl.load(tmp_path / "rank"), tensors)


@pytest.mark.parametrize(
    ("kind", "lost"),
    [
        ("native", "__3_0.distcp"),
        ("native", ".metadata"),
        ("uncoordinated", "__1.metadata"),
        ("shards", shard(1)),
        ("shards", shard(3)),
        ("numbered", shard(4, 2, 3)),
    ],
)
def test_a_lost_file_is_named(copy, kind, lost):
    ((folder := copy(kind)) / lost).unlink()
    with pytest.raises(wl.CheckpointError, match=f"{lost} is missing"):
        wl.open(folder)


@pytest.mark.parametrize(
    ("kind", "lost"),
    [
        ("uncoordinated", "__3.metadata"),
        *(("numbered", f"shard-0000{n}-*1-of*") for n in "124"),
        ("numbered", "*-00003-of-*"),
        ("numbered", "shard-0000[34]-*2-of*"),
    ],
)
def test_a_tensor_is_never_smaller_or_absent_for_a_lost_file(copy, kind, lost):
    for path in (folder := copy(kind)).glob(lost):
        path.unlink()
    with pytest.raises(wl.CheckpointError, match="is missing"):
        wl.open(folder)


def test_a_lost_last_rank_shows_in_the_shapes(copy, recwarn):
    folder = copy("even")
    assert_same(wl.load(folder), even_model().state_dict())
    assert not recwarn
    (folder / shard(4)).unlink()
    with pytest.warns(UserWarning, match="files of 3 rank"):
        wl.open(folder)


def test_a_file_that_every_rank_overwrote_is_refused(saves):
    with pytest.raises(wl.CheckpointError, match=r"one rank's chunks.*save_distributed=True"):
        wl.open(saves / "overwritten")


def test_a_shard_of_an_earlier_save_is_an_error(copy):
    shutil.copy((folder := copy("shards")) / shard(4), folder / shard(5))
    with pytest.raises(wl.CheckpointError, match="from another save"):
        wl.open(folder)


def _move_chunk(metadata):
    metadata.state_dict_metadata["rows"].chunks[0].sizes = torch.Size([4, 6])


def _drop_places(metadata):
    metadata.storage_data = {k: v for k, v in metadata.storage_data.items() if k.fqn != "grid"}


def _lead_outside(metadata):
    for place in metadata.storage_data.values():
        place.relative_path = "../" + place.relative_path


def _change_dtype(metadata):
    metadata.state_dict_metadata["rows"].properties.dtype = torch.float16


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda metadata: metadata.state_dict_metadata["grid"].chunks.pop(), "'grid'.*missing"),
        (_move_chunk, "'rows'"),
        (_drop_places, "'grid'.*missing"),
        (_lead_outside, "outside its folder"),
        (_change_dtype, "'rows'.*different saves"),
    ],
)
def test_metadata_that_does_not_fit_the_files_is_refused(copy, edit, message):
    edit_metadata(folder := copy("native"), edit)
    with pytest.raises(wl.CheckpointError, match=message):
        wl.open(folder)


@pytest.mark.parametrize(("padding", "message"), [(b"", "cut short"), (bytes(900), "corrupt")])
def test_a_data_file_that_lost_its_end_is_refused(copy, padding, message):
    path = copy("native") / "__2_0.distcp"
    path.write_bytes(path.read_bytes()[:-900] + padding)
    with pytest.raises(wl.CheckpointError, match=f"__2_0.distcp.*{message}"):
        wl.open(path.parent)


def test_no_code_in_the_metadata_runs(copy, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    edit_metadata(folder := copy("native"), lambda m: setattr(m, "planner_data", Trap()))
    assert_same(wl.load(folder), whole_tensors())
    assert not (tmp_path / "ran").exists()


def test_a_compressed_chunk_is_listed_and_refused(copy):
    def compress(metadata):
        for index, place in metadata.storage_data.items():
            place.transform_descriptors = ["stream.zstd/1"] if index.fqn == "rows" else None

    edit_metadata(folder := copy("native"), compress)
    assert [name for name, info in wl.open(folder).items() if info.dtype is None] == ["rows"]
    with pytest.raises(wl.CheckpointError, match=r"'rows'.*compression"):
        wl.load(folder)


def test_too_many_chunks_are_refused(saves, monkeypatch):
    monkeypatch.setattr("weight_loader.formats.dcp_metadata.MOST_CHUNKS", 20)
    with pytest.raises(wl.CheckpointError, match="limit of 20 chunks"):
        wl.open(saves / "native")


def test_verify_checks_each_chunks_crc(tmp_path):
    tensors = {"a": randn(64), "b": randn(64, seed=1)}
    dcp.save(tensors, checkpoint_id=tmp_path)
    read_file(LocalFolder(str(tmp_path)), ".metadata").verify()
    path = tmp_path / "__0_0.distcp"
    path.write_bytes(path.read_bytes().replace(tensors["b"].numpy().tobytes(), bytes(256)))
    with pytest.raises(wl.CheckpointError, match="CRC"):
        read_file(LocalFolder(str(tmp_path)), ".metadata").verify()


@pytest.mark.parametrize("kind", ["native", "shards"])
def test_converting_joins_the_chunks(saves, kind, tmp_path):
    from safetensors.torch import load_file

    wl.convert(saves / kind, tmp_path / "m.safetensors")
    assert_same(load_file(tmp_path / "m.safetensors"), whole_tensors())
    wl.convert(saves / kind, tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]
    assert "DCP_SHARDING_INFO" not in wl.open(tmp_path / "m.safetensors").metadata
