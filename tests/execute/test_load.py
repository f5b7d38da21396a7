import gc
import threading

import pytest
import torch

import weight_loader as wl
from tests.support import assert_same, can_be_cold, layers, make_cold, randn, run_python, write_file
from weight_loader.execute import Executor
from weight_loader.plan.options import parse_options

TENSORS = layers(12)


def test_tensors_own_their_memory(checkpoint, device):
    loaded = checkpoint.load(device=device)
    assert list(loaded) == list(checkpoint)
    for tensor in loaded.values():
        assert tensor.device == device and tensor.is_contiguous() and not tensor.is_inference()
        assert tensor.data_ptr() % 64 == 0 and tensor.untyped_storage().nbytes() == tensor.nbytes
    kept = loaded.pop("layers.3.bias")
    for tensor in loaded.values():
        tensor.zero_()
    del loaded, tensor
    gc.collect()
    assert_same(kept, TENSORS["layers.3.bias"])


def test_writing_to_a_mapped_tensor_changes_neither_the_file_nor_other_loads(checkpoint):
    first, second = checkpoint.load(io="mmap"), checkpoint.load(io="mmap")
    first["norm.weight"].zero_()
    assert_same(second, TENSORS)
    assert_same(checkpoint.load(), TENSORS)


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"prefix": "layers.1"}, ["layers.1.bias", "layers.1.weight"]),
        ({"prefix": "layers.1."}, ["layers.1.bias", "layers.1.weight"]),
        ({"prefix": iter(["norm/", "norm.weight", "embed"])}, ["embed.weight", "norm.weight"]),
        ({"prefix": ""}, TENSORS),
        ({"prefix": []}, []),
        ({"names": "norm.weight"}, ["norm.weight"]),
        ({"prefix": "layers", "names": {"norm.weight", "layers.2.bias"}}, ["layers.2.bias"]),
        ({"prefix": "layers.2", "names": lambda info: len(info.shape) == 2}, ["layers.2.weight"]),
    ],
)
def test_selection(checkpoint, selection, expected):
    assert_same(checkpoint.load(**selection), {name: TENSORS[name] for name in expected})


@pytest.mark.parametrize(
    ("selection", "nearest"),
    [
        ({"prefix": ["norm", "layer.1"]}, "'layers.1'"),
        ({"prefix": "emb"}, "'embed'"),
        ({"names": ["norm.wieght"]}, "'norm.weight'"),
        ({"slices": {"norm": (slice(2),)}}, "'norm.weight'"),
    ],
)
def test_a_name_that_matches_nothing_shows_the_nearest(checkpoint, selection, nearest):
    with pytest.raises(wl.MismatchError, match=f"nearest names are {nearest}"):
        checkpoint.stream(**selection)


def test_rename_maps_and_skips_and_other_options_see_checkpoint_names(checkpoint):
    loaded = checkpoint.load("layers.1", rename={"layers.1.bias": "b", "layers.1.weight": None})
    assert_same(loaded, {"b": TENSORS["layers.1.bias"]})
    assert list(checkpoint.load("norm", rename=str.upper)) == ["NORM.WEIGHT"]
    with pytest.raises(wl.MismatchError, match=r"both 'layers\.1\.bias' and 'layers\.1\.weight'"):
        checkpoint.load("layers.1", rename=lambda name: "same")


def test_a_quantised_checkpoint_keeps_its_weights_and_scales(tmp_path, device):
    scales = "weight_scale weight_scale_inv input_scale k_scale v_scale scales absmax quant_map"
    scales += " gate_up_proj_scale_inv w13_weight_scale weight_scale_2 activation_scale SCB"
    kept = {f"q.{name}": randn(3) for name in scales.split()}
    kept |= {"q.weight": randn(4, 4, dtype=torch.float8_e4m3fn), "ids": torch.arange(3)}
    cast = {"norm.weight": randn(4), "logit_scale": randn(1), "layer_scales": randn(2)}
    path = write_file(tmp_path / "m.safetensors", kept | cast)
    expected = kept | {name: tensor.bfloat16() for name, tensor in cast.items()}
    for dtype in (torch.bfloat16, "bfloat16", "bf16", "torch.bfloat16"):
        assert_same(wl.load(path, dtype=dtype, device=device), expected)

    chosen = {"q.weight": torch.float16, "q.scales": "fp16", "ids": torch.float16}
    loaded = wl.load(path, dtype=lambda info: chosen.get(info.name), device=device)
    assert_same(loaded, kept | cast | {name: kept[name].half() for name in chosen})


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e5m2, torch.float8_e4m3fn])
def test_overflow_names_the_tensor(tmp_path, device, dtype):
    tensors = {"fine": torch.tensor([1.0, float("inf")]), "large": torch.tensor([1.0, 1e6])}
    with pytest.warns(wl.CastOverflowWarning) as caught:
        loaded = wl.load(
            write_file(tmp_path / "m.safetensors", tensors), dtype=dtype, device=device
        )
    [warning] = [w for w in caught if w.category is wl.CastOverflowWarning]
    assert "'large'" in str(warning.message)
    assert_same(loaded, {name: tensor.to(dtype) for name, tensor in tensors.items()})


@pytest.mark.parametrize("read", ["load", "stream"])
def test_progress_rises_to_the_total_in_the_callers_thread(checkpoint, device, read):
    calls = []

    def progress(done, total):
        calls.append((done, total, threading.get_ident()))

    dict(getattr(checkpoint, read)(device=device, progress=progress, staging_bytes=1 << 14))
    total = sum(tensor.nbytes for tensor in TENSORS.values())
    assert calls == sorted(set(calls)) and calls[-1][0] == total
    assert {call[1:] for call in calls} == {(total, threading.get_ident())}


def test_the_progress_bar_goes_to_stderr(checkpoint, capsys):
    checkpoint.load(progress=True)
    printed = capsys.readouterr()
    assert "Loading" in printed.err and not printed.out


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"io": "fast"}, ValueError),
        ({"threads": 0}, ValueError),
        ({"threads": 1.5}, TypeError),
        ({"staging_bytes": "1GB"}, TypeError),
        ({"dtype": "float17"}, ValueError),
        ({"dtype": torch.int8}, ValueError),
        ({"dtype": float}, TypeError),
        ({"device": "gpu"}, ValueError),
        ({"device": ["cpu"]}, TypeError),
        ({"device": "cuda:99"}, wl.DeviceError),
        ({"device": "xla"}, wl.DeviceError),
        ({"prefix": 3}, TypeError),
        ({"rename": "x"}, TypeError),
        ({"rename": lambda name: 1}, TypeError),
        ({"slices": {"norm.weight": (0,)}}, TypeError),
        ({"slices": {"norm.weight": (slice(None, None, -1),)}}, ValueError),
        ({"slices": {"norm.weight": (slice(1), slice(1))}}, wl.MismatchError),
        ({"slices": {"norm.weight": (slice(0, 3.0),)}}, TypeError),
        ({"group": "world"}, TypeError),
        ({"dtpye": "f16"}, TypeError),
    ],
)
def test_a_wrong_argument_is_refused(checkpoint, options, error):
    with pytest.raises(error):
        checkpoint.load(**options)


def test_other_devices_get_a_copy_from_the_cpu(checkpoint):
    loaded = checkpoint.load(device="meta", dtype=torch.float32)
    assert {(t.device.type, t.dtype) for t in loaded.values()} == {("meta", torch.float32)}
    assert {n: t.shape for n, t in loaded.items()} == {n: t.shape for n, t in TENSORS.items()}


def test_torchs_default_device_does_not_redirect_a_load(checkpoint):
    with torch.device("meta"):
        loaded = checkpoint.load(slices=lambda info: (slice(None, None, 2),))
    assert_same(loaded, {name: tensor[::2] for name, tensor in TENSORS.items()})


def test_a_closed_checkpoint_refuses_new_loads_but_finishes_a_stream(checkpoint):
    with checkpoint:
        stream = checkpoint.stream()
    assert_same(dict(stream), TENSORS)
    with pytest.raises(ValueError, match="closed"):
        checkpoint.load()


def test_auto_reads_cold_data_directly_and_cached_data_through_the_cache(tmp_path):
    path = write_file(tmp_path / "m.safetensors", {"w": randn(1 << 21)})
    if not can_be_cold(path):
        pytest.skip("this file system has no direct I/O")

    def path_taken():
        options = parse_options()
        assert_same(Executor().load(wl.open(path)._moves(options), options), {"w": randn(1 << 21)})
        return str(options.tally)

    assert path_taken() == "buffered"
    make_cold(path)
    assert [path_taken(), path_taken()] == ["direct", "direct"]


def test_a_checkpoint_works_after_a_fork_even_in_mid_stream(tmp_path):
    path = write_file(tmp_path / "m.safetensors", layers(40, 128))
    printed = run_python(
        """
        import os, sys, torch, safetensors.torch, weight_loader as wl
        torch.set_num_threads(1)
        expected, checkpoint = safetensors.torch.load_file(sys.argv[1]), wl.open(sys.argv[1])
        same = lambda pairs: all(torch.equal(tensor, expected[name]) for name, tensor in pairs)
        before = checkpoint.load()
        stream = checkpoint.stream(io="direct", staging_bytes=1 << 18)
        next(stream)
        if (child := os.fork()) == 0:
            try:
                list(stream)
            except RuntimeError as error:
                print("fork" in str(error), same(checkpoint.load().items()), same(before.items()))
            sys.exit()
        print(os.waitpid(child, 0)[1], same(stream))
        """,
        path,
    )
    assert printed.split() == ["True", "True", "True", "0", "True"]


@pytest.mark.parametrize("values", [[0.4, 1e6], [1, 300], [0.0, float("nan")]], ids=str)
def test_a_cast_to_integers_that_wraps_gives_a_warning(tmp_path, values, recwarn):
    path = write_file(tmp_path / "m.safetensors", {"w": torch.tensor(values)})
    assert wl.load(path, slices={"w": (slice(1),)}, dtype=lambda _: torch.int8)["w"] == int(
        values[0]
    )
    assert not recwarn
    with pytest.warns(wl.CastOverflowWarning, match="'w'.*int8"):
        wl.load(path, dtype=lambda _: torch.int8)
