import pytest
import torch
from safetensors.torch import load_file

import weight_loader as wl
from tests.support import assert_same, layers, randn, random_bits, write_file


def views():
    base = randn(6, 8)
    return {
        "plain": base,
        "transposed": base.T,
        "columns": base[1:, ::3],
        "expanded": base[0].expand(3, 8),
        "conjugate": (base * (1 + 2j)).conj(),
        "parameter": torch.nn.Parameter(randn(2, 2)),
        "fp8": random_bits((4, 4), torch.float8_e4m3fn),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
    }


@pytest.mark.parametrize("io", ["auto", "mmap", "direct"])
def test_a_dict_loads_into_memory_of_its_own(device, io):
    for place, to in ((device, "cpu"), ("cpu", device), (device, device)):
        given = {name: tensor.to(place) for name, tensor in views().items()}
        taken = {tensor.untyped_storage().data_ptr() for tensor in given.values()} - {0}
        checkpoint = wl.open(given)
        for loaded in (wl.load(given, device=to, io=io), dict(checkpoint.stream(device=to, io=io))):
            assert list(loaded) == list(given)
            assert_same(loaded, views())
            for tensor in loaded.values():
                assert tensor.is_contiguous() and not tensor.requires_grad
                assert tensor.untyped_storage().data_ptr() not in taken


def test_a_dict_takes_the_options_of_a_file():
    tensors = layers()
    loaded = wl.load(
        tensors, "layers.1", dtype="float32", slices=lambda _: slice(3, 9, 2), rename=str.upper
    )
    names = ("layers.1.weight", "layers.1.bias")
    assert_same(loaded, {name.upper(): tensors[name][3:9:2].float() for name in names})


def test_a_load_sees_the_values_of_its_own_time():
    source, model = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    checkpoint = wl.open(source.state_dict())
    torch.nn.init.ones_(source.weight)
    checkpoint.load_into(model)
    assert_same(model.state_dict(), source.state_dict())


def test_dicts_and_files_overlay_each_other(tmp_path):
    path = write_file(tmp_path / "m.safetensors", layers())
    first, second = {"norm.weight": randn(3), "new": randn(2)}, {"new": randn(4)}
    assert_same(wl.load(path, overlays=first), layers() | first)
    assert_same(wl.load(first, overlays=[path, second]), first | layers() | second)
    wl.convert(first, tmp_path / "out.safetensors", overlays=second)
    assert_same(load_file(tmp_path / "out.safetensors"), first | second)


@pytest.mark.parametrize("keep", ["auto", "disk"])
def test_a_swappers_base_may_be_the_models_own_state_dict(tmp_path, keep):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
    before, down, up = model[0].weight.detach().clone(), randn(2, 4), randn(4, 2, seed=1)
    path = write_file(tmp_path / "a.safetensors", {"0.lora_A.weight": down, "0.lora_B.weight": up})
    torch.testing.assert_close(
        wl.load(model.state_dict(), lora=path)["0.weight"], before + up @ down
    )
    swapper = wl.LoraSwapper(model, base=model.state_dict(), keep=keep)
    swapper.add("a", path)
    swapper.activate("a")
    torch.testing.assert_close(model[0].weight.detach(), before + up @ down)
    swapper.activate(None)
    assert_same(model[0].weight, before)


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (torch.nn.UninitializedParameter, "no plain values"),
        (freed, "no memory here"),
    ],
)
def test_a_tensor_with_no_plain_values_is_listed_and_refused(make, cause):
    checkpoint = wl.open({"odd": make(), "w": randn(2)})
    assert_same(checkpoint.load(names=lambda info: info.dtype is not None), {"w": randn(2)})
    with pytest.raises(wl.CheckpointError, match=f"'odd'.*{cause}"):
        checkpoint.load()


def test_memory_that_is_freed_after_opening_is_not_read():
    checkpoint = wl.open({"w": (tensor := torch.ones(4))})
    tensor.untyped_storage().resize_(0)
    with pytest.raises(wl.CheckpointError, match=r"'w'.*freed"):
        checkpoint.load()


def test_only_extra_state_may_be_something_else():
    assert list(wl.open({"fc._extra_state": None, "fc.weight": randn(2)})) == ["fc.weight"]
    for wrong in ({"model": layers()}, {"w": randn(2).numpy()}, {0: randn(2)}):
        with pytest.raises(TypeError, match=r"not a tensor|must be a str"):
            wl.open(wrong)
    with pytest.raises(ValueError, match="revision"):
        wl.open(layers(), revision="main")


def test_a_source_that_is_the_model_itself_is_read_before_it_is_overwritten(device):
    flat = randn(4, 8).to(device)
    model, before = dict(zip("abc", flat[:3], strict=True)), flat.cpu().clone()
    source = {"b": flat[0], "a": flat[1], "c": flat.view(-1)[12:20]}
    wl.open(source).load_into(model)
    assert_same(model, {"a": before[1], "b": before[0], "c": before.view(-1)[12:20]})
    wl.open(model).load_into(model)
    assert_same(flat[:2], before[[1, 0]])
