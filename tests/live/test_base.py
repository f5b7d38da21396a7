import os
import warnings

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import Net, factors, fused, state, write_peft
from tests.support import assert_same, write_file
from weight_loader.execute import Executor

A, B = factors(seed=1), factors(("square",), seed=2)


def test_a_model_that_is_already_fused_gets_a_warning_unless_it_was_updated(tmp_path):
    base = write_file(tmp_path / "base.safetensors", state(model := Net()))
    adapter = write_peft(tmp_path / "a", A)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        wl.LoraSwapper(Net().bfloat16(), base).add("a", adapter)
        swapper = wl.LoraSwapper(model, base)
        with swapper.updating():
            wl.open(base).load_into(model, lora=adapter)
        swapper.add("a", adapter)
    with pytest.warns(UserWarning, match=r"up\.weight.*differs from the base"):
        wl.LoraSwapper(model, base).add("a", adapter)


def test_a_base_on_disk_is_trusted_again_only_if_its_values_are_intact(tmp_path):
    file = write_file(tmp_path / "base.safetensors", base := state(model := Net()))
    swapper = wl.LoraSwapper(model, file, "disk")
    swapper.add("a", write_peft(tmp_path / "a", A))
    swapper.activate("a")
    os.chmod(file, 0o600)
    os.link(file, tmp_path / "link")
    swapper.add("b", write_peft(tmp_path / "b", B))
    swapper.activate("b")
    assert_same(state(model), fused(base, (B, 1)))

    os.replace(write_file(tmp_path / "new.safetensors", state(Net(seed=1))), file)
    with pytest.raises(wl.CheckpointError, match="Put the original file back"):
        swapper.activate(None)
    assert_same(state(model), fused(base, (B, 1)))
    os.replace(write_file(tmp_path / "new.safetensors", base), file)
    swapper.activate(None)
    assert_same(state(model), base)


def test_a_vocabulary_resized_in_updating_asks_for_a_new_swapper(tmp_path):
    swapper = wl.LoraSwapper(model := Net())
    adapter = write_peft(tmp_path, A | {"embed.weight": torch.ones(30, 16)})
    with swapper.updating():
        model.embed = torch.nn.Embedding(30, 16)
    with pytest.raises(wl.AdapterError, match="make a new LoraSwapper"):
        swapper.add("a", adapter)
    wl.LoraSwapper(model).add("a", adapter)


def test_a_swap_reads_as_the_swapper_was_told_to(tmp_path, monkeypatch):
    model, seen, real = Net(), set(), Executor.run
    base = write_file(tmp_path / "base.safetensors", before := state(model))
    adapter = wl.open_adapter(write_peft(tmp_path / "a", factors()))

    def recording(executor, moves, options, *rest, **more):
        seen.add((options.io, options.threads, options.staging_bytes))
        return real(executor, moves, options, *rest, **more)

    monkeypatch.setattr(Executor, "run", recording)
    swapper = wl.LoraSwapper(model, base, "disk", io="buffered", threads=2, staging_bytes=1 << 20)
    swapper.add("a", adapter)
    swapper.activate("a")
    assert_same(state(model), fused(before, (factors(), 1)))
    assert seen == {("buffered", 2, 1 << 20)}
