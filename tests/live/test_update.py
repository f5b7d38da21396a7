import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from safetensors.torch import save_file

import weight_loader as wl
from tests.lora.handmade import Net, assert_near, factors, fused, state, write_peft
from tests.support import assert_same
from weight_loader.live import staging, update, weights

A, B = factors(("up", "down"), seed=1), factors(("down", "square"), seed=2)


def values(seed, dtype=torch.bfloat16):
    return state(Net(seed=seed).to(dtype))


def saved(path, tensors):
    save_file(tensors, path)
    return path


@pytest.fixture
def make(tmp_path, device):
    def make(keep="auto", active="a", base=True):
        model = Net().bfloat16().to(device)
        file = saved(tmp_path / "base.safetensors", state(model))
        swapper = wl.LoraSwapper(model, file if base else None, keep)
        swapper.add("a", write_peft(tmp_path / "a", A))
        swapper.activate(active)
        return model, swapper

    return make


@pytest.fixture
def no_room(monkeypatch):
    """Host memory is too small to stage a checkpoint, or to hold a snapshot."""
    monkeypatch.setattr(staging, "free_memory", lambda place: 1000)


@pytest.fixture(params=["staged", "staged on the host", "read twice"])
def room(request, monkeypatch):
    if request.param == "read twice":
        request.getfixturevalue("no_room")
    elif request.param == "staged on the host":
        monkeypatch.setattr(staging, "free_memory", lambda at: 1 << 30 if at.type == "cpu" else 0)


def fail_writes(monkeypatch, *numbers, error=MemoryError):
    """These writes, counted from now, scribble over the model and then fail."""
    calls, passes = count(), weights.Weights._passes

    def failing(self, views, *rest):
        def scribble():
            next(iter(views.values())).data.zero_()
            raise error("injected")
            yield

        return [scribble()] if next(calls) in numbers else passes(self, views, *rest)

    monkeypatch.setattr(weights.Weights, "_passes", failing)


@pytest.mark.parametrize("keep", ["device", "host", "disk"])
def test_an_update_becomes_the_base_of_every_adapter(make, keep, room, tmp_path):
    model, swapper = make(keep)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    homes = {name: origin.on_gpu is None for name, origin in swapper._weights.kept.items()}
    for seed in (1, 2):
        swapper.update(saved(tmp_path / f"{seed}.safetensors", new := values(seed)))
        assert swapper.active == {"a": 1}
        assert_same(state(model), fused(new, (A, 1)))
    assert homes == {name: o.on_gpu is None for name, o in swapper._weights.kept.items()}
    swapper.add("b", write_peft(tmp_path / "b", B))
    swapper.activate("b")
    assert_same(state(model), fused(new, (B, 1)))
    swapper.activate(None)
    assert_same(state(model), new)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_trainers_tensors_may_change_once_they_are_taken(make, device, dtype):
    model, swapper = make()
    trainer = Net(seed=1).to(dtype).to(device)
    swapper.update(trainer.state_dict())
    for parameter in trainer.parameters():
        parameter.data.zero_()
    assert_same(state(model), fused(values(1), (A, 1)))
    swapper.activate(None)
    assert_same(state(model), values(1))


def test_the_models_own_tensors_can_trade_places(make, room):
    model, swapper = make()
    own, old = model.state_dict(), state(model)
    traded = {"embed.weight": own["lm_head.weight"], "lm_head.weight": own["embed.weight"]}
    expected = old | state(traded)
    swapper.update(traded, partial=True)
    assert_same(state(model), expected)


def poisoned(name, value):
    tensors = values(1)
    tensors[name].view(-1)[-1] = value
    return tensors


UNFIT = {
    "lacks 'square.bias'": {n: t for n, t in values(1).items() if n != "square.bias"},
    r"'up.weight' in .* has shape \[16, 32\]": values(1) | {"up.weight": torch.zeros(16, 32)},
    "'lm_head.weight' in .* has 1 NaN or inf": poisoned("lm_head.weight", torch.nan),
    "'down.weight' in .* has 1 NaN or inf": poisoned("down.weight", -torch.inf),
    "has 'deeper.weight', which the model lacks": values(1) | {"deeper.weight": torch.ones(2)},
    "'up.bias' in .* is int8": values(1) | {"up.bias": torch.ones(32, dtype=torch.int8)},
}


@pytest.mark.parametrize("active", ["a", None])
def test_an_unfit_checkpoint_changes_no_bit(make, active, room, tmp_path):
    model, swapper = make(active=active)
    before, file = state(model), tmp_path / "new.safetensors"
    for cause, tensors in UNFIT.items():
        with pytest.raises(wl.WeightLoaderError, match=cause):
            swapper.update(saved(file, tensors))
    os.truncate(saved(file, values(1)), file.stat().st_size - 8)
    with pytest.raises(wl.CheckpointError, match="cut short"):
        swapper.update(file)
    assert_same(state(model), before)
    swapper.activate(None)
    assert_same(state(model), values(0))


@pytest.mark.parametrize("active", ["a", None])
@pytest.mark.parametrize("harm", ["remove", "rewrite"])
@pytest.mark.parametrize("step", ["stage", "way_back", "_finish"])
def test_a_file_that_goes_midway_gives_the_old_model_or_the_new(
    make, active, harm, step, room, tmp_path, monkeypatch, recwarn
):
    model, swapper = make(active=active)
    before, file = state(model), saved(tmp_path / "new.safetensors", values(1))
    other = saved(tmp_path / "other.safetensors", values(2)).read_bytes()
    os.utime(file, (1, 1))
    real = getattr(module := weights if step == "_finish" else update, step)

    def harmed(*arguments):
        file.unlink(missing_ok=True) if harm == "remove" else file.write_bytes(other)
        return real(*arguments)

    monkeypatch.setattr(module, step, harmed)
    if step != "stage" and staging.fits_in_memory(10_000, 1):
        swapper.update(file)
        assert_same(state(model), fused(values(1), (A, 1 if active else 0)))
    else:
        with pytest.raises(wl.CheckpointError, match=r"new\.safetensors"):
            swapper.update(file)
        assert_same(state(model), before)


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("keep", ["host", "disk"])
def test_a_failed_write_goes_back(make, keep, error, room, tmp_path, monkeypatch):
    model, swapper = make(keep)
    before = state(model)
    fail_writes(monkeypatch, 0, error=error)
    with pytest.raises(error, match="injected"):
        swapper.update(saved(tmp_path / "new.safetensors", values(1)))
    with swapper.use("a"):
        assert_same(state(model), before)
    with swapper.use(None):
        assert_same(state(model), values(0))


def test_with_room_only_to_stage_a_failed_write_is_made_again(make, monkeypatch):
    model, swapper = make(base=False)
    monkeypatch.setattr(update, "way_back", lambda *_: None)
    fail_writes(monkeypatch, 0)
    swapper.update(values(1))
    assert_same(state(model), fused(values(1), (A, 1)))


def test_a_mixture_is_never_served(make, tmp_path, monkeypatch):
    model, swapper = make()
    fail_writes(monkeypatch, 0, 1)
    calls = [
        lambda: swapper.update(values(1)),
        swapper.use("a").__enter__,
        lambda: swapper.activate(None),
        lambda: swapper.add("b", write_peft(tmp_path / "b", B)),
        swapper.updating().__enter__,
    ]
    for call in calls:
        with pytest.raises(wl.WeightLoaderError, match=r"could not be undone \(MemoryError: inj"):
            call()
    with pytest.raises(wl.MismatchError, match="half written"):
        swapper.update({"up.bias": values(1)["up.bias"]}, partial=True)
    swapper.update(values(2))
    with swapper.use("a"):
        assert_same(state(model), fused(values(2), (A, 1)))


@pytest.mark.parametrize("base", ["none", "gone", "outdated"])
def test_with_no_way_back_it_is_refused(make, base, no_room, tmp_path):
    model, swapper = make(base=base != "none")
    before = state(model)
    if base == "gone":
        (tmp_path / "base.safetensors").unlink()
    elif base == "outdated":
        saved(tmp_path / "base.safetensors", values(3))
    with pytest.raises(wl.DeviceError, match="no way back"):
        swapper.update(saved(tmp_path / "new.safetensors", values(1)))
    assert_same(state(model), before)


def test_a_partial_update_under_other_names(make):
    model, swapper = make()
    new = {name: values(1)[name] for name in ("up.weight", "square.bias")}
    source = {f"ema.{name}": tensor for name, tensor in new.items()} | {"step": torch.ones(1)}
    naming = {"prefix": "ema", "rename": lambda name: name.removeprefix("ema.")}
    with pytest.raises(wl.MismatchError, match=r"lacks 'embed.weight'"):
        swapper.update(source, **naming)
    with pytest.raises(wl.MismatchError, match="which the model lacks"):
        swapper.update(source, partial=True)
    swapper.update(source, partial=True, **naming)
    assert_same(state(model), fused(values(0) | new, (A, 1)))
    swapper.update({f"module.{name}": tensor for name, tensor in values(2).items()})
    assert_same(state(model), fused(values(2), (A, 1)))


def test_an_infinity_that_the_model_has_may_stay():
    mask = torch.tensor([0, -torch.inf, -torch.inf])
    swapper = wl.LoraSwapper(views := {"mask": mask.clone()})
    swapper.update({"mask": mask + 1})
    for wrong in (mask.flip(0), mask * 0):
        with pytest.raises(wl.CheckpointError, match="NaN or infinite"):
            swapper.update({"mask": wrong})
    assert_same(views, {"mask": mask + 1})


@pytest.mark.filterwarnings("ignore::weight_loader.CastOverflowWarning")
def test_a_value_that_overflows_the_models_dtype_is_refused():
    swapper = wl.LoraSwapper(views := {"w": torch.ones(3).half()})
    with pytest.raises(wl.CheckpointError, match="fit the model's dtype"):
        swapper.update({"w": torch.full((3,), 1e6)})
    assert views["w"].tolist() == [1, 1, 1]


def test_a_quantised_checkpoint_of_the_same_layout_is_copied(device):
    def layer(seed):
        codes = values(seed)["up.weight"].to(torch.float8_e4m3fn)
        return {"up.weight": codes, "up.weight_scale": torch.full((32, 1), seed + 1.0)}

    views = {name: tensor.to(device) for name, tensor in layer(0).items()}
    swapper = wl.LoraSwapper(views)
    swapper.update(layer(1))
    with pytest.raises(wl.MismatchError, match="codes and scales together"):
        swapper.update({"up.weight": layer(2)["up.weight"]}, partial=True)
    (broken := layer(2))["up.weight"].view(torch.uint8)[3, 3] = 0x7F
    with pytest.raises(wl.CheckpointError, match="1 NaN"):
        swapper.update(broken)
    assert_same(state(views), layer(1))


def test_a_head_that_an_adapter_untied_follows_the_embedding(tmp_path):
    model, on_head = Net(tied=True), factors(("lm_head",))
    swapper = wl.LoraSwapper(model)
    swapper.add("head", write_peft(tmp_path / "head", on_head))
    swapper.activate("head")
    new = state(Net(tied=True, seed=1))
    swapper.update({name: tensor for name, tensor in new.items() if name != "lm_head.weight"})
    assert_same(state(model), fused(new, (on_head, 1)))
    with pytest.raises(wl.MismatchError, match="stored with different values"):
        swapper.update(state(Net(seed=2)))


def test_a_rank_takes_its_part_under_a_dora_across_ranks(tmp_path, monkeypatch):
    dora, part = factors(("down",), dora=True), (slice(None), slice(16, 32))
    old, new, slices = values(0, torch.float32), values(1, torch.float32), {"down.weight": part}
    views = {"down.weight": old["down.weight"][part].clone()}
    swapper = wl.LoraSwapper(views, saved(tmp_path / "old.safetensors", old), slices=slices)
    swapper.add("dora", write_peft(tmp_path / "dora", dora, use_dora=True))
    swapper.activate("dora")
    before, file = state(views), saved(tmp_path / "new.safetensors", new)
    with pytest.raises(wl.MismatchError, match=r"the base's has \[16, 32\]"):
        swapper.update(new | {"down.weight": torch.ones(16, 64)})
    fail_writes(monkeypatch, 0)
    with pytest.raises(MemoryError):
        swapper.update(file)
    assert_same(state(views), before)
    swapper.update(file)
    for strength in (1, 0):
        swapper.activate({"dora": strength})
        whole = fused(new, (dora, 1)) if strength else new
        assert_near(views, {"down.weight": whole["down.weight"][part]})


def test_requests_swaps_and_new_adapters_go_on_while_it_is_staged(make, tmp_path, monkeypatch):
    model, swapper = make()
    real, seen = update.stage, []

    def meanwhile():
        swapper.add("b", write_peft(tmp_path / "b", B))
        with swapper.use("b"):
            seen.append(state(model))

    def stage(*arguments):
        if not seen:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(meanwhile).result(60)
        return real(*arguments)

    monkeypatch.setattr(update, "stage", stage)
    swapper.update(values(1))
    assert_same(seen[0], fused(values(0), (B, 1)))
    assert_same(state(model), fused(values(1), (B, 1)))
    swapper.activate(None)
    assert_same(state(model), values(1))


def test_no_request_sees_two_checkpoints():
    views = {f"w{number}": torch.zeros(4096) for number in range(16)}
    swapper, stop = wl.LoraSwapper(views), threading.Event()

    def client():
        while not stop.wait(0.001):
            with swapper.use(None):
                assert len(torch.cat(list(views.values())).unique()) == 1

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            for step in range(20):
                swapper.update({name: torch.full((4096,), float(step)) for name in views})
        finally:
            stop.set()
    assert [client.result() for client in clients] == [None] * 4
    assert views["w0"][0] == 19


def test_a_timeout_changes_nothing_and_lets_requests_in_again(make):
    model, swapper = make()
    before = state(model)
    with ThreadPoolExecutor(1) as pool, swapper.use("a"):
        for change in (
            lambda: swapper.update(values(1), timeout=0.01),
            lambda: swapper.activate(None, 0),
        ):
            with pytest.raises(TimeoutError, match="nothing was changed"):
                pool.submit(change).result()
        pool.submit(swapper.activate, "a", 0).result()
        with pytest.raises(wl.AdapterError, match=r"inside use\(\)"):
            swapper.update(values(1))
    assert_same(state(model), before)
    for timeout, kind in ((-1, ValueError), (float("nan"), ValueError), ("1", TypeError)):
        with pytest.raises(kind, match="timeout must be"):
            swapper.activate(None, timeout)
