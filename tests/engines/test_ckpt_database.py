import json
import logging
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import weight_loader as wl
from tests.support import assert_same, layers, randn, write_file, write_shards

BASE = layers(12) | {"steps": torch.arange(4)}
OVERLAY = {"layers.1.weight": randn(32, 32, seed=7), "prefix.weight": randn(4, 8)}
LORA_A = "base_model.model.layers.0.lora_A.weight"
ADAPTER = {LORA_A: randn(4, 32), "base_model.model.layers.0.lora_B.weight": randn(32, 4)}
CONFIG = {"r": 4, "lora_alpha": 8, "lora_dropout": 0.1, "target_modules": ["q_proj"]}


def write_adapter(folder, suffix, config=CONFIG):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    if suffix == "bin":
        torch.save(ADAPTER, folder / "adapter_model.bin")
    else:
        write_file(folder / "adapter_model.safetensors", ADAPTER)
    return folder


@pytest.fixture
def db(tmp_path):
    (tmp_path / "tuned").mkdir()
    torch.save(OVERLAY, tmp_path / "tuned/pytorch_model.bin")
    database = wl.CkptDatabase(str(write_shards(tmp_path / "base", BASE, 3)), tmp_path / "tuned")
    database.load_lora("sql", write_adapter(tmp_path / "sql", "safetensors"))
    database.load_lora("chat", write_adapter(tmp_path / "chat", "bin", CONFIG | {"r": 2}))
    return database


def assert_each(actual, expected):
    assert isinstance(actual, list)
    assert_same(dict(enumerate(actual)), dict(enumerate(expected)))


def test_names_are_those_of_the_base_and_the_overlay(db):
    assert sorted(db.get_pretrain_tensor_names()) == sorted(BASE | OVERLAY)


def test_load_tensor_gives_one_for_each_file_with_the_overlay_last(db):
    name = "layers.1.weight"
    assert_each(db.load_tensor(name), [BASE[name].half(), OVERLAY[name].half()])
    assert_each(db.load_tensor(name, None), [BASE[name], OVERLAY[name]])
    assert_each(db.load_tensor("norm.weight", torch.float32), [BASE["norm.weight"].float()])
    assert db.load_tensor("absent") == []


@pytest.mark.parametrize("datatype", [torch.float16, torch.int32, None])
def test_integers_are_never_cast(db, datatype):
    assert_each(db.load_tensor("steps", datatype), [BASE["steps"]])


def test_a_type_is_found_in_whichever_file_it_is(db):
    types = map(db.get_tensor_type, ["embed.weight", "steps", "prefix.weight"])
    assert list(types) == [torch.bfloat16, torch.int64, torch.float32]
    with pytest.raises(wl.MismatchError, match="nearest names are 'steps'"):
        db.get_tensor_type("step")


def test_orders_sort_into_the_order_of_the_bytes(db):
    def place(name):
        path = Path(db.get_tensor_order(name)[0][0])
        return path, path.read_bytes().index(BASE[name].view(torch.uint8).numpy().tobytes())

    assert sorted(BASE, key=db.get_tensor_order) == sorted(BASE, key=place)
    assert db.get_tensor_order("layers.1.weight")[1][0].endswith("tuned/pytorch_model.bin")
    assert db.get_tensor_order("absent") == []


@pytest.mark.parametrize("direct_io", [False, True])
@pytest.mark.parametrize(
    "prefixes", ["layers.1", ("layers.1.", "pre"), ["layers.1", "layers.10."], "", [], "absent"]
)
def test_prefixes_match_as_startswith_does(db, prefixes, direct_io, device):
    loaded = db.load_tensors_by_prefix(prefixes, str(device), direct_io)
    starts = prefixes if isinstance(prefixes, str) else tuple(prefixes)
    assert set(loaded) == {name for name in BASE | OVERLAY if name.startswith(starts)}
    for name, tensors in loaded.items():
        assert_each(tensors, [held[name] for held in (BASE, OVERLAY) if name in held])
        assert {tensor.device for tensor in tensors} == {device}


def test_a_prefix_reads_only_its_own_bytes(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    torch.save(layers(8, 512), tmp_path / "pytorch_model.bin")
    db = wl.CkptDatabase(tmp_path)
    db.load_tensors_by_prefix("norm.", "cpu", False)
    before = bytes_read()
    db.load_tensors_by_prefix("layers.3.", "cpu", False)
    assert bytes_read() - before < 1.05 * 513 * 512 * 2


def test_adapters_are_listed_and_loaded(db):
    for name in ("sql", "chat"):
        assert sorted(db.get_lora_tensor_names(name)) == sorted(ADAPTER)
        assert_each(db.load_lora_tensor(name, LORA_A), [ADAPTER[LORA_A].half()])
        assert_each(db.load_lora_tensor(name, LORA_A, None), [ADAPTER[LORA_A]])
    assert db.get_lora_tensor_names("absent") == []
    assert db.load_lora_tensor("absent", LORA_A) == db.load_lora_tensor("sql", "absent") == []


def test_an_adapters_config_is_given_and_an_unknown_one_has_rank_0(db):
    config = db.get_lora_config("sql")
    given = config.rank, config.lora_alpha, config.lora_dropout, config.target_modules
    assert given == tuple(CONFIG.values())
    assert (db.get_lora_config("chat").rank, db.get_lora_config("absent").rank) == (2, 0)


def test_has_lora_means_exactly_one(db):
    assert (db.has_lora(), db.get_first_lora_name()) == (False, "sql")
    assert (db.remove_lora("sql"), db.remove_lora("sql")) == (True, False)
    assert (db.has_lora(), db.get_first_lora_name()) == (True, "chat")
    db.remove_lora("chat")
    assert (db.has_lora(), db.get_first_lora_name()) == (False, None)


def test_a_bad_adapter_is_refused_and_changes_nothing(db, tmp_path):
    with pytest.raises(wl.AdapterError, match="'sql' is in use"):
        db.load_lora("sql", tmp_path / "chat")
    with pytest.raises(wl.AdapterError, match="has no adapter_model"):
        db.load_lora("new", tmp_path / "base")
    with pytest.raises(wl.AdapterError, match='"r" is missing or wrong'):
        db.load_lora("new", write_adapter(tmp_path / "bad", "bin", CONFIG | {"r": "4"}))
    assert (db.get_lora_config("sql").rank, db.remove_lora("new")) == (4, False)


def test_an_adapter_with_another_scale_is_warned_of(db, tmp_path, caplog):
    db.load_lora("new", write_adapter(tmp_path / "rs", "bin", CONFIG | {"use_rslora": True}))
    assert "use_rslora" in caplog.text


def test_dump_lora_info_logs_each_adapter(db, caplog):
    with caplog.at_level(logging.INFO):
        db.dump_lora_info()
    assert [("'sql'" in line, "'chat'" in line) for line in caplog.messages] == [(1, 0), (0, 1)]


def test_model_parallel_parts_come_back_in_order(tmp_path):
    for part in (2, 0, 1):
        torch.save({"w": randn(2, seed=part)}, tmp_path / f"consolidated.{part:02}.pth")
    torch.save({"w": randn(9)}, tmp_path / "other.pt")
    torch.save({"w": randn(9)}, tmp_path / "adapter_model.bin")
    parts = [randn(2, seed=part) for part in range(3)]
    assert_each(wl.CkptDatabase(tmp_path).load_tensor("w", None), parts)


def test_the_index_leaves_out_stale_tensors_and_other_files(tmp_path):
    write_shards(tmp_path, {"a": randn(2), "b": randn(3)})
    write_file(tmp_path / "model-00002-of-00002.safetensors", {"a": randn(9), "b": randn(3)})
    write_file(tmp_path / "consolidated.safetensors", {"a": randn(9)})
    assert_each(wl.CkptDatabase(tmp_path).load_tensor("a", None), [randn(2)])


def test_an_overlay_that_is_a_base_file_counts_once(tmp_path):
    torch.save(OVERLAY, tmp_path / "pytorch_model.bin")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/pytorch_model.bin").symlink_to(tmp_path / "pytorch_model.bin")
    for overlay in (tmp_path, tmp_path / "linked"):
        assert len(wl.CkptDatabase(tmp_path, overlay).load_tensor("prefix.weight")) == 1


def test_an_overlay_folder_without_its_file_is_warned_of(tmp_path, caplog):
    wl.CkptDatabase(write_shards(tmp_path, BASE), tmp_path)
    assert "no fine-tune overlay" in caplog.text


def test_no_path_gives_an_empty_database():
    db = wl.CkptDatabase(None)
    assert db.get_pretrain_tensor_names() == db.load_tensor("w") == []
    assert db.load_tensors_by_prefix("", "cpu", False) == {}
    assert not db.has_lora()


def test_a_path_that_is_no_models_folder_is_refused(tmp_path):
    with pytest.raises(wl.CheckpointError, match="no model weights"):
        wl.CkptDatabase(tmp_path)
    with pytest.raises(wl.CheckpointError, match="is not a folder"):
        wl.CkptDatabase(write_file(tmp_path / "model.safetensors", BASE))


@pytest.mark.parametrize(
    ("pattern", "numbers", "absent"),
    [
        ("consolidated.{:02}.pth", [0, 2], 1),
        ("consolidated.{:02}.pth", [1], 0),
        ("mp_rank_{:02}_model_states.pt", [1, 2], 0),
        ("llama2-part{}.bin", [1, 2, 4], 3),
    ],
)
def test_a_gap_among_model_parallel_parts_is_an_error(tmp_path, pattern, numbers, absent):
    for number in numbers:
        torch.save({"w": randn(2)}, tmp_path / pattern.format(number))
    with pytest.raises(wl.CheckpointError, match=f"{pattern.format(absent)} is missing"):
        wl.CkptDatabase(tmp_path)


def test_files_that_share_no_tensor_may_skip_numbers(tmp_path):
    for number in (1, 3):
        torch.save({f"w{number}": randn(2)}, tmp_path / f"layer_{number}.pt")
    assert wl.CkptDatabase(tmp_path).get_pretrain_tensor_names() == ["w1", "w3"]


def test_parts_come_in_the_order_of_their_numbers(tmp_path):
    for number in range(12):
        torch.save({"w": torch.tensor([number])}, tmp_path / f"part{number}.pt")
    assert torch.cat(wl.CkptDatabase(tmp_path).load_tensor("w")).tolist() == list(range(12))


def test_the_file_lists_give_each_files_own_tensors(db):
    files = db.pretrain_file_list
    assert (files, db.finetune_file_list) == (db.PretrainFileList, db.FinetuneFileList)
    assert db.is_safetensor and (db.is_ft_style, db.ft_weight_params) == (False, None)
    assert db.get_max_file_size() == max(Path(file.file_name).stat().st_size for file in files)
    assert_same({n: t for file in files for n, t in file.load_tensors("cpu").items()}, BASE)
    (tuned,) = db.finetune_file_list
    assert sorted(OVERLAY, key=tuned.get_tensor_read_order) == tuned.get_tensor_names()
    assert_same(tuned.load_tensor("prefix.weight"), OVERLAY["prefix.weight"].half())
    adapters = db.lora_ckpt.LoraFileList
    assert [(config.name, config.get_scale()) for config in adapters] == [("sql", 2), ("chat", 4)]
    assert sorted(adapters[db.get_lora_config("sql")][0].get_tensor_names()) == sorted(ADAPTER)


def test_an_engines_own_export_is_known_by_its_index(tmp_path):
    index = write_shards(tmp_path, BASE) / "model.safetensors.index.json"
    fields = {"is_ft_style_weight": True, "__env__params__": {"TP_SIZE": 2}}
    index.write_text(json.dumps(json.loads(index.read_text()) | fields))
    db = wl.CkptDatabase(tmp_path, recycle_handles=True)
    assert (db.is_ft_style, db.ft_weight_params) == (True, {"TP_SIZE": 2})


@pytest.mark.parametrize("part", [(slice(1, 3),), (-1, slice(0, 8, 2)), (slice(None), 3), (2, 2)])
def test_a_slice_is_of_the_last_file_and_an_integer_drops_its_axis(db, part):
    name = "layers.1.weight"
    assert_same(db.load_tensor_slice(name, part, torch.float64), OVERLAY[name][part].double())
    assert db.get_tensor_shape("prefix.weight") == (4, 8)
    assert_same(db.load_tensor(name, data_type=None)[-1], OVERLAY[name])


def test_the_iterator_splits_stacks_and_reads_only_what_the_filter_takes(db):
    assert_same(dict(db.fastsafetensors_weights_iterator("cpu", False)), BASE)
    wanted = {"steps": BASE["steps"], "row.7": BASE["embed.weight"][7]}
    options = {"stacked_key_config": {"embed.weight": "row.{expert_id}"}}
    pairs = db.fastsafetensors_weights_iterator(
        "cpu", local_copyout_filter=wanted.__contains__, **options
    )
    assert_same(dict(pairs), wanted)


def test_filtering_keeps_the_files_in_which_a_whole_name_matches(db):
    db.filter_by_tensor_name_regexes([re.compile("step")])
    assert len(db.pretrain_file_list) == 3
    db.filter_by_tensor_name_regexes([re.compile("step.")])
    assert [db.has_tensor(n) for n in ("steps", "embed.weight", "prefix.weight")] == [1, 0, 1]


@pytest.mark.parametrize(
    ("model", "other"),
    [
        ("pytorch_model.bin", "value_head.safetensors"),
        ("model.safetensors", "model.fp16.safetensors"),
    ],
)
def test_neither_a_side_file_nor_a_variant_is_a_part_of_the_model(tmp_path, model, other):
    for name, value in ((model, 1.0), (other, 2.0)):
        tensors = {"w": torch.full((2,), value)}
        (torch.save if name.endswith(".bin") else save_file)(tensors, tmp_path / name)
    assert [t.tolist() for t in wl.CkptDatabase(str(tmp_path)).load_tensor("w")] == [[1, 1]]
