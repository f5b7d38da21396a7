"""Loading code gives the same bits with placeholders as with the tensors of safetensors."""

import copy
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import weight_loader as wl
from tests.lora.handmade import Net, factors, fused, state, write_peft
from tests.support import assert_same, randn, write_file
from weight_loader.execute import Executor

STORED = {"a": randn(6, 8), "b": randn(4, 6, 4, seed=1), "c": randn(12, seed=2)}
STORED |= {"d": randn(8, 6, seed=3, dtype=torch.bfloat16), "e": randn(seed=4)}


@pytest.fixture
def stored(tmp_path):
    return write_file(tmp_path / "model.safetensors", STORED)


@pytest.fixture
def runs(monkeypatch):
    """For each run of an executor, its moves."""
    seen, run = [], Executor.run

    def spy(self, moves, *args, **kwargs):
        seen.append(moves := list(moves))
        return run(self, moves, *args, **kwargs)

    monkeypatch.setattr(Executor, "run", spy)
    return seen


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_load_state_dict_is_one_plan(tmp_path, device, assign, mode, runs):
    path = write_file(tmp_path / "model.safetensors", expected := state(Net(seed=1)))
    model = Net().to("meta" if assign else device)
    with wl.open(path) as ckpt, mode(), ckpt.deferred(device=device) as weights:
        assert list(weights) == list(ckpt) and "up.weight" in weights
        model.load_state_dict(weights, assign=assign)
        assert not runs
    path.unlink()
    assert_same(state(model), expected)
    assert [len(moves) for moves in runs] == [len(expected)]
    for parameter in model.parameters():
        assert type(parameter) is nn.Parameter and parameter.requires_grad
        assert parameter.device == device and not vars(parameter)
    model.up(torch.ones(16, device=device)).sum().backward()
    assert model.up.weight.grad is not None


def test_a_packed_loader_reads_only_its_boxes_straight_into_place(tmp_path, device, runs):
    tensors = {part: randn(8, 6, seed=seed) for seed, part in enumerate([*"qkvo", "turned"])}
    path = write_file(tmp_path / "model.safetensors", tensors | {"unused": randn(9)})

    def load(weights):
        qkv, o = (torch.zeros(s, dtype=torch.float16, device=device) for s in [(12, 6), (8, 3)])
        for at, part in enumerate("qkv"):
            qkv.narrow(0, 4 * at, 4).copy_(weights[part].narrow(0, 4, 4).to(device))
        o[:] = weights["o"].chunk(2, dim=1)[1].contiguous()
        turned = torch.zeros(3, 8, device=device)
        turned.copy_(weights["turned"].to(device).t().contiguous()[3:])
        return {"qkv": qkv, "o": o, "turned": turned}

    with wl.open(path).deferred() as weights:
        model = load(weights)
    assert_same(model, load(load_file(path)))
    [moves] = runs
    assert sum(move.nbytes for move in moves) == sum(t.nbytes for t in model.values())
    assert all(move.into is not None for move in moves)


def random_view(tensor, draw):
    for _ in range(draw.randrange(4)):
        if not tensor.dim():
            return tensor.unsqueeze(0) if draw.random() < 0.5 else tensor
        axis = draw.randrange(tensor.dim())
        size = tensor.shape[axis]
        start, before = draw.randrange(size), (slice(None),) * axis
        tensor = draw.choice(
            [
                lambda t, a, s, n, b: t.narrow(a, s, draw.randint(1, n - s)),
                lambda t, a, s, n, b: t[(*b, slice(s, None, draw.randint(1, 2)))],
                lambda t, a, s, n, b: t.select(a, s),
                lambda t, a, s, n, b: t.unbind(a)[s],
                lambda t, a, s, n, b: t.transpose(0, a),
                lambda t, a, s, n, b: t.unsqueeze(a),
                lambda t, a, s, n, b: t.chunk(2, a)[-1],
                lambda t, a, s, n, b: t.reshape(-1),
                lambda t, a, s, n, b: t.unflatten(a, (2, -1)) if n % 2 == 0 else t.squeeze(),
                lambda t, a, s, n, b: t.contiguous(),
                lambda t, a, s, n, b: t.movedim(a, 0).contiguous(),
                lambda t, a, s, n, b: t.data,
                lambda t, a, s, n, b: t.to(draw.choice([torch.float32, torch.bfloat16])),
            ]
        )(tensor, axis, start, size, before)
    return tensor


def random_place(parameters, shape, draw):
    """A view of this shape: dense, or some columns of a wider matrix, perhaps transposed."""
    flat = draw.choice(parameters).data
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.3 else range(len(shape))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] + (draw.random() < 0.2) * draw.randint(1, 2)
    return flat.as_strided(shape, strides, draw.randrange(0, 120, 4))


def random_loader(weights, seed):
    draw = random.Random(seed)
    parameters = [torch.zeros(600), torch.zeros(600), torch.zeros(600, dtype=torch.bfloat16)]
    seen, kept = [], []
    for _ in range(draw.randint(1, 12)):
        source = draw.choice(kept) if kept and draw.random() < 0.3 else None
        values = random_view(weights[draw.choice("abcde")] if source is None else source, draw)
        place = random_place(parameters, values.shape, draw)
        step = draw.randrange(20)
        if step < 8:
            place.copy_(values)
        elif step == 8:
            place[...] = values
        elif step == 9:
            place.copy_(values * 2)
        elif step == 10:
            place.fill_(3)
        elif step == 11:
            place.mul_(2)
        elif step == 12:
            seen.append(place.clone())
        elif step == 13:
            seen.append(torch.tensor(draw.choice(parameters[:2]).numpy().copy()))
        elif step == 14:
            seen.append(torch.cat([values.flatten(), place.flatten()]))
        elif step == 15:
            values.add_(1)
        elif step == 16:
            at = draw.randrange(2)
            parameters[at].data = -parameters[at].data
        elif step == 17:
            seen.append(torch.tensor(values.flatten()[0].item()))
        else:
            kept.append(values)
    return dict(enumerate(parameters + seen + kept))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_random_chains_of_views_copies_overwrites_and_reads(stored, mode, dtype):
    ckpt = wl.open(stored)
    for seed in range(150):
        real = {name: t.to(dtype or t.dtype, copy=True) for name, t in STORED.items()}
        with mode():
            expected = random_loader(real, seed)
            with ckpt.deferred(dtype=dtype) as weights:
                actual = random_loader(weights, seed)
        assert all(type(tensor) is torch.Tensor for tensor in actual.values()), seed
        assert_same({seed: actual}, {seed: expected})


def test_kept_placeholders_end_as_real_tensors_that_share_as_views_do(stored):
    parameter = nn.Parameter(torch.zeros(12))
    with wl.open(stored) as ckpt, ckpt.deferred() as weights:
        whole = weights["a"]
        row, twin = whole[2], copy.deepcopy(weights["d"])
        parameter.data = weights["c"]
        turned = weights["d"].t_()
    stored.unlink()
    row.zero_()
    assert_same(whole, STORED["a"].index_fill(0, torch.tensor(2), 0))
    assert_same(
        {0: parameter, 1: twin, 2: turned}, {0: STORED["c"], 1: STORED["d"], 2: STORED["d"].T}
    )
    with pytest.raises(ValueError, match="only inside"):
        weights["a"]


def test_code_that_goes_round_torch_sees_the_write(stored, runs):
    first, second = torch.zeros(12), torch.zeros(12)
    with wl.open(stored).deferred() as weights:
        first.copy_(weights["c"])
        assert not runs
        first.data_ptr()
        assert runs
        array = second.numpy()
        second.copy_(weights["c"])
        assert array.tolist() == STORED["c"].tolist()


def test_a_loader_may_use_threads(stored):
    def load(name):
        return torch.zeros_like(STORED[name]).copy_(weights[name][...]) * 2

    with wl.open(stored).deferred() as weights, ThreadPoolExecutor(2) as pool:
        doubled = dict(zip(weights, pool.map(load, weights), strict=True))
    assert_same(doubled, {name: tensor * 2 for name, tensor in STORED.items()})


@pytest.mark.parametrize("last", [0, 1])
def test_the_later_write_wins_between_nested_blocks(stored, last):
    place, values = torch.zeros(12), [STORED["c"], torch.ones(12)]
    with wl.open(stored).deferred() as outer, wl.open({"c": values[1]}).deferred() as inner:
        place.copy_((outer, inner)[1 - last]["c"])
        place.copy_((outer, inner)[last]["c"])
    assert_same(place, values[last])


def test_a_block_that_raises_reads_nothing(stored, runs):
    place = torch.zeros(12)
    with pytest.raises(KeyError), wl.open(stored).deferred() as weights:
        place.copy_(kept := weights["c"])
        weights["absent"]
    assert not runs and not place.any()
    with pytest.raises(ValueError, match="never read"):
        kept.sum()


@pytest.mark.parametrize("is_enabled", [False, True])
def test_the_collector_rests_only_while_nothing_is_read(stored, is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(KeyError), wl.open(stored).deferred() as weights:
            assert not gc.isenabled()
            weights["absent"]
        assert gc.isenabled() is is_enabled
        with wl.open(stored).deferred() as weights:
            weights["a"].sum()
            assert gc.isenabled() is is_enabled
    finally:
        gc.enable()


def test_a_copy_that_torch_refuses_is_refused(stored):
    with wl.open(stored).deferred() as weights:
        with pytest.raises(RuntimeError, match="must match"):
            torch.zeros(8, 6).copy_(weights["a"])
        with pytest.raises(RuntimeError, match="leaf"):
            nn.Parameter(torch.zeros(12)).copy_(weights["c"])
        with pytest.raises(RuntimeError, match="single memory location"):
            torch.zeros(1).expand(12).copy_(weights["c"])


def test_small_tensors_whose_values_are_needed_are_read_together(tmp_path, runs):
    scales = {f"experts.{n}.scale": torch.tensor(float(n)) for n in range(200)}
    path = write_file(tmp_path / "model.safetensors", scales | {"other": randn(4)})
    with wl.open(path).deferred("experts") as weights:
        found = {name: weights[name].item() for name in weights}
    assert found == {name: scale.item() for name, scale in scales.items()}
    assert [len(moves) for moves in runs if moves] == [200]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_options_of_a_load_apply(tmp_path, device, dtype):
    base, adapter = state(Net()), factors()
    path = write_file(tmp_path / "model.safetensors", base)
    options = {"lora": write_peft(tmp_path / "adapter", adapter), "rename": str.upper}
    options |= {"slices": {"up.weight": (slice(4, None, 2),)}, "dtype": dtype}
    place = torch.zeros(5, 8, device=device)
    with wl.open(path).deferred("up", **options) as weights:
        assert sorted(weights) == ["UP.BIAS", "UP.WEIGHT"]
        place.copy_(weights["UP.WEIGHT"][3:8, 8:])
    assert_same(place, fused(base, (adapter, 1))["up.weight"][4::2][3:8, 8:].to(dtype).float())
