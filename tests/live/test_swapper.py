import copy
import gc
import random
import warnings
import weakref

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import Net, assert_near, factors, fused, state, write_peft
from tests.support import ON_DOUBLE, assert_same, randn, write_file
from weight_loader.execute import Executor
from weight_loader.live import pristine

KEEPS = ["device", "host", "disk"]
A, B = factors(("up", "down"), seed=1), factors(("down", "square"), seed=2)


@pytest.fixture
def make(tmp_path, device):
    """A model on the device, and a swapper that knows the adapters "a" and "b"."""

    def make(keep="auto", dtype=torch.bfloat16, stored=None, tied=False):
        model = Net(tied).to(stored or dtype)
        names = {name: t for name, t in state(model).items() if not (tied and "lm_head" in name)}
        base = write_file(tmp_path / "base.safetensors", names)
        model = model.to(dtype).to(device)
        swapper = wl.LoraSwapper(model, base, keep)
        swapper.add("a", write_peft(tmp_path / "a", A))
        swapper.add("b", write_peft(tmp_path / "b", B))
        return model, swapper, state(model)

    return make


@pytest.mark.parametrize("keep", KEEPS)
def test_random_swaps_never_drift(make, keep, device):
    model, swapper, base = make(keep)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    mixes = [{}, {"a": 1}, {"b": 1}, {"a": 0.5, "b": -0.25}, {"b": -0.25, "a": 0.5}]
    expected = [fused(base, *(({"a": A, "b": B}[n], s) for n, s in m.items())) for m in mixes]
    choose = random.Random(0).randrange
    for _ in range(12 if device.type == "cuda" and ON_DOUBLE else 1000):
        swapper.activate(mixes[at := choose(len(mixes))])
        assert swapper.active == mixes[at]
        assert_same(state(model), expected[at])
    swapper.activate(None)
    assert_same(state(model), base)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


@pytest.mark.parametrize("keep", KEEPS)
def test_every_mode_starts_from_the_models_dtype_and_not_the_files(make, keep):
    model, swapper, base = make(keep, torch.bfloat16, stored=torch.float32)
    swapper.activate("a")
    assert_same(state(model), fused(base, (A, 1)))


def test_a_swap_writes_and_keeps_only_what_adapters_touch(make):
    model, swapper, _ = make()
    before = {name: parameter._version for name, parameter in model.named_parameters()}
    swapper.activate("a")
    written = {name for name, p in model.named_parameters() if p._version != before[name]}
    assert written == {"up.weight", "down.weight"}
    assert set(swapper._weights._pristine.origins) == {*written, "square.weight"}
    swapper.remove("b")
    assert set(swapper._weights._pristine.origins) == written


def test_a_dropped_swapper_frees_its_copies_at_once(tmp_path):
    swapper = wl.LoraSwapper(Net())
    swapper.add("a", write_peft(tmp_path, A))
    swapper.activate("a")
    kept = weakref.ref(swapper._weights._pristine)
    del swapper
    assert kept() is None


@pytest.mark.cuda
@pytest.mark.parametrize("keep", ["device", "host"])
def test_factors_stay_on_the_device_only_beside_the_base_and_until_removed(tmp_path, keep):
    gc.collect()  # or earlier tests' tensors could go between the two readings
    swapper = wl.LoraSwapper(Net().cuda(), keep=keep)
    adapter = wl.open_adapter(write_peft(tmp_path, A))
    swapper.add("0", adapter)
    swapper.activate("0")
    held = torch.cuda.memory_allocated()
    for number in range(1, 20):
        swapper.add(str(number), adapter)
    swapper.activate("19")
    assert (torch.cuda.memory_allocated() > held) == (keep == "device")
    for number in range(1, 20):
        swapper.remove(str(number))
    assert torch.cuda.memory_allocated() == held


@pytest.mark.cuda
def test_a_swap_waits_for_work_that_a_request_queued_on_its_own_stream(tmp_path):
    model = Net().cuda()
    base, swapper = state(model), wl.LoraSwapper(model)
    swapper.add("a", write_peft(tmp_path, A))
    with swapper.use("a"), torch.cuda.stream(torch.cuda.Stream()):
        seen = model.up.weight.detach().clone()
    swapper.activate(None)
    torch.cuda.synchronize()
    assert_same(seen, fused(base, (A, 1))["up.weight"])


def test_auto_falls_to_the_host_and_then_to_the_disk(make, monkeypatch, device):
    def kept_in(free):
        monkeypatch.setattr(pristine, "free_memory", free)
        file = make()[1]._weights._pristine.origins["up.weight"].info._file
        return file.tensor.device if hasattr(file, "tensor") else "disk"

    assert kept_in(lambda place: 1 << 30) == device
    assert kept_in(lambda place: 1 << 30 if place.type == "cpu" else 0) == torch.device("cpu")
    assert kept_in(lambda place: 0) == "disk"


def test_a_disk_that_differs_from_the_model_is_never_trusted(tmp_path, monkeypatch):
    other = write_file(tmp_path / "other.safetensors", state(Net(seed=1)))
    model, adapter = Net(), write_peft(tmp_path / "a", A)
    with pytest.raises(wl.MismatchError, match=r"up\.weight.*keep="):
        wl.LoraSwapper(model, other, "disk").add("a", adapter)
    monkeypatch.setattr(pristine, "free_memory", lambda place: 0)
    swapper = wl.LoraSwapper(model, other)
    swapper.add("a", adapter)
    swapper.activate("a")
    swapper.activate(None)
    assert_same(state(model), state(Net()))


def test_adding_and_removing_take_effect_while_active(make, tmp_path):
    model, swapper, base = make()
    swapper.activate({"a": 0.5, "b": 1})
    other = factors(("square",), seed=3)
    swapper.add("a", write_peft(tmp_path / "a", other))
    assert_same(state(model), fused(base, (other, 0.5), (B, 1)))
    swapper.remove("b")
    assert swapper.active == {"a": 0.5}
    assert_same(state(model), fused(base, (other, 0.5)))


def test_a_refusal_leaves_the_model_and_the_adapters_as_they_were(make, tmp_path):
    model, swapper, base = make()
    dora = write_peft(tmp_path / "dora", factors(dora=True), use_dora=True)
    partial = write_peft(tmp_path / "part", A | {f"x.{k}": v.clone() for k, v in A.items()})
    swapper.add("dora", dora)
    swapper.activate({"a": 1, "b": 1})
    for attempt, cause in [
        (lambda: swapper.add("a", partial), "Only 2 of"),
        (lambda: swapper.add("a", dora), "DoRA"),
        (lambda: swapper.activate({"a": 1, "dora": 1}), "DoRA"),
        (lambda: swapper.activate("absent"), "no adapter named 'absent'"),
        (lambda: swapper.remove("absent"), "no adapter named 'absent'"),
    ]:
        with pytest.raises(wl.AdapterError, match=cause):
            attempt()
        assert swapper.active == {"a": 1, "b": 1}
        assert_same(state(model), fused(base, (A, 1), (B, 1)))
    swapper.activate({"a": 1, "dora": 0})
    assert swapper.active == {"a": 1}
    assert_same(state(model), fused(base, (A, 1)))


def test_wrong_arguments_are_plain_errors():
    with pytest.raises(ValueError, match="needs base"):
        wl.LoraSwapper(Net(), keep="disk")
    with pytest.raises(ValueError, match="keep must be"):
        wl.LoraSwapper(Net(), keep="gpu")
    with pytest.raises(ValueError, match="finite"):
        wl.LoraSwapper(Net()).activate({"a": float("nan")})
    with pytest.raises(TypeError, match="name"):
        wl.LoraSwapper(Net()).activate(["a"])


def interrupt_runs(monkeypatch, errors):
    """Each of the next runs writes its first tensor only, and then raises the next error."""
    real, errors = Executor.run, list(errors)

    def cut_short(executor, moves, options, error):
        yield from real(executor, moves[:1], options)
        raise error

    def run(*given):
        return cut_short(*given, errors.pop(0)) if errors else real(*given)

    monkeypatch.setattr(Executor, "run", run)


@pytest.mark.parametrize("keep", KEEPS)
def test_an_interrupted_swap_goes_back(make, keep, monkeypatch):
    model, swapper, base = make(keep)
    swapper.activate("a")
    interrupt_runs(monkeypatch, [KeyboardInterrupt()])
    with pytest.raises(KeyboardInterrupt):
        swapper.activate("b")
    assert swapper.active == {"a": 1}
    with swapper.use("a"):
        assert_same(state(model), fused(base, (A, 1)))


@pytest.mark.parametrize("second", [wl.CheckpointError("again"), KeyboardInterrupt()])
def test_a_swap_that_cannot_go_back_bars_use_until_one_succeeds(make, monkeypatch, second):
    model, swapper, base = make("disk")
    swapper.activate("a")
    interrupt_runs(monkeypatch, [wl.CheckpointError("unreadable"), second])
    with pytest.raises((wl.CheckpointError, KeyboardInterrupt)):
        swapper.activate("b")
    for choice in ("a", "b", None):
        with pytest.raises(wl.AdapterError, match="activate"), swapper.use(choice):
            pass
    swapper.activate("a")
    with swapper.use("a"):
        assert_same(state(model), fused(base, (A, 1)))


def test_a_rewritten_base_is_noticed_before_any_write(make, tmp_path):
    model, swapper, base = make("disk")
    swapper.activate("a")
    write_file(tmp_path / "base.safetensors", state(Net(seed=1)))
    with pytest.raises(wl.CheckpointError, match="changed"):
        swapper.activate("b")
    with swapper.use("a"):
        assert_same(state(model), fused(base, (A, 1)))


@pytest.mark.parametrize("keep", KEEPS)
def test_updating_puts_a_new_base_under_the_adapters(make, keep, tmp_path):
    model, swapper, old = make(keep)
    new = old | {"down.weight": randn(16, 32, dtype=torch.bfloat16, seed=9)}
    swapper.activate("a")
    with swapper.updating():
        assert_same(state(model), old)
        wl.open(write_file(tmp_path / "new.safetensors", new)).load_into(model)
    assert swapper.active == {"a": 1}
    assert_same(state(model), fused(new, (A, 1)))
    swapper.activate("b")
    assert_same(state(model), fused(new, (B, 1)))
    with pytest.raises(ZeroDivisionError), swapper.updating():
        raise ZeroDivisionError
    assert_same(state(model), fused(new, (B, 1)))


def test_a_tensor_replaced_behind_its_back_is_an_error_and_no_silent_miss(make):
    model, swapper, base = make()
    fresh = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with swapper.updating():
        model.load_state_dict(fresh, assign=True)
    swapper.activate("a")
    assert_same(state(model), fused(base, (A, 1)))
    model.square.weight = torch.nn.Parameter(model.square.weight.detach().clone())
    with pytest.raises(wl.MismatchError, match="updating"):
        swapper.activate("b")


def new_module(model):
    model.square = copy.deepcopy(model.square)


def new_table(model):
    model.square._parameters = copy.deepcopy(model.square._parameters)


@pytest.mark.parametrize("change", [new_module, new_table])
def test_a_replaced_module_or_table_of_parameters_is_an_error_too(make, change):
    model, swapper, base = make()
    change(model)
    with pytest.raises(wl.MismatchError, match=r"square\.weight.*was replaced"):
        swapper.activate("b")
    with pytest.raises(wl.MismatchError, match=r"square\.weight.*was replaced"):
        swapper.update({name: tensor + 1 for name, tensor in base.items()})
    assert_same(state(model), base)


def test_a_new_module_that_takes_over_the_tensor_is_still_swapped(make):
    model, swapper, base = make()
    model.square = copy.copy(model.square)
    swapper.activate("b")
    assert_same(state(model), fused(base, (B, 1)))


@pytest.mark.parametrize("keep", KEEPS)
def test_tied_weights_are_untied_and_can_still_be_updated(make, keep, tmp_path, device):
    model, swapper, base = make(keep, tied=True)
    head = factors(("lm_head",))
    assert model.lm_head.weight is model.embed.weight
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        swapper.add("head", write_peft(tmp_path / "head", head))
    assert any("CUDA graph" in str(w.message) for w in caught) == (device.type == "cuda")
    swapper.activate("head")
    assert_same(state(model), fused(base, (head, 1)))

    address, new = model.lm_head.weight.data_ptr(), state(Net(True, seed=1).bfloat16())
    once = {name: tensor for name, tensor in new.items() if name != "lm_head.weight"}
    with swapper.updating():
        wl.open(write_file(tmp_path / "new.safetensors", once)).load_into(model)
    assert model.lm_head.weight.data_ptr() == address
    assert_same(state(model), fused(new, (head, 1)))
    swapper.activate(None)
    assert_same(state(model), new)


def test_tied_views_are_refused_as_they_must_stay_one_tensor(tmp_path):
    views = Net(tied=True).state_dict()
    with pytest.raises(wl.AdapterError, match=r"'embed\.weight', 'lm_head\.weight' are tied"):
        wl.LoraSwapper(views).add("a", write_peft(tmp_path, factors(("lm_head",))))


def test_a_compiled_model_follows_swaps_without_recompiling(tmp_path):
    graphs, model = [], torch.nn.Sequential()
    model.add_module("up", Net().up)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    swapper, x = wl.LoraSwapper(compiled), randn(2, 16)
    swapper.add("a", write_peft(tmp_path, factors(("up",))))
    before = compiled(x)
    with swapper.use("a"):
        assert torch.equal(compiled(x), model(x)) and not torch.equal(compiled(x), before)
    assert len(graphs) == 1


PARTS = {"up.weight": (slice(8, 20),), "down.weight": (slice(None), slice(8, 20))}


def packed_views(base, device):
    """One rank's parts, as strided views into a shared buffer."""
    packed = torch.zeros(28, 20, dtype=base["up.weight"].dtype).to(device)
    views = {"up.weight": packed[:12, :16], "down.weight": packed[12:, :12]}
    for name, view in views.items():
        view.copy_(base[name][PARTS[name]])
    return views


@pytest.mark.parametrize("keep", KEEPS)
@pytest.mark.parametrize("dora", [False, True])
def test_a_rank_fuses_its_own_parts_and_skips_other_ranks_layers(tmp_path, device, keep, dora):
    base, tensors = state(Net()), factors(("up", "down", "square"), dora=dora)
    views = packed_views(base, device)
    file = write_file(tmp_path / "base.safetensors", base)
    swapper = wl.LoraSwapper(views, file, keep, lambda info: PARTS.get(info.name))
    swapper.add("a", write_peft(tmp_path / "a", tensors, use_dora=dora))
    for strength in (1, 0.5, 0):
        swapper.activate({"a": strength})
        whole = fused(base, (tensors, strength)) if strength else base
        assert_near(views, {name: whole[name][PARTS[name]] for name in views})


def test_without_a_base_the_adapter_gives_the_whole_shapes(tmp_path):
    base = state(Net())
    views = packed_views(base, "cpu")
    swapper = wl.LoraSwapper(views, slices=PARTS)
    swapper.add("a", write_peft(tmp_path / "a", A))
    swapper.activate("a")
    assert_same(views, {name: fused(base, (A, 1))[name][PARTS[name]] for name in views})
    with pytest.raises(wl.AdapterError, match=r"down\.weight.*base="):
        swapper.add("dora", write_peft(tmp_path / "dora", factors(dora=True), use_dora=True))
    with pytest.raises(wl.AdapterError, match="no module 'square'"):
        swapper.add("b", write_peft(tmp_path / "b", B))
    with pytest.raises(wl.AdapterError, match=r"slices gives \[4, 16\]"):
        wl.LoraSwapper(views, slices=PARTS | {"up.weight": (slice(4),)}).add("a", tmp_path / "a")
