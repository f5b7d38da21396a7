import shutil
import threading

import pytest
import torch

import weight_loader as wl
from tests.lora.models import tiny
from tests.sources.server import Hub, isolate, serving
from tests.support import assert_same, layers, write_file, write_shards

TENSORS = layers(count=4, width=128)
NEWER = layers(count=4, width=128, seed=1)
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    isolate(monkeypatch, tmp_path)
    with serving(write_shards(tmp_path / "repository", TENSORS), Hub) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server


def cached_shards(hub):
    return sorted(path.name for path in hub.root.parent.glob("cache/*/snapshots/*/*.safetensors"))


def push(hub, tensors):
    write_shards(hub.root, tensors)
    hub.commit = "b" * 40


def test_opening_fetches_only_headers(hub):
    checkpoint = wl.open("org/model")
    assert {name: info.shape for name, info in checkpoint.items()} == {
        name: tensor.shape for name, tensor in TENSORS.items()
    }
    assert hub.sent < 4096
    assert cached_shards(hub) == []


def test_a_prefix_downloads_only_its_shard(hub):
    loaded = wl.load("org/model", "layers.3")
    assert_same(loaded, {name: TENSORS[name] for name in ("layers.3.weight", "layers.3.bias")})
    assert cached_shards(hub) == [SECOND]


def test_an_update_takes_what_was_pushed_last(hub):
    swapper = wl.LoraSwapper(model := wl.load("org/model"), "org/model")
    push(hub, NEWER)
    swapper.update("org/model")
    assert_same(model, NEWER)


def test_a_cached_model_costs_one_request(hub):
    wl.load("org/model")
    hub.requests.clear()
    assert_same(wl.load("org/model"), TENSORS)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("outage", ["offline", "drop", 503])
def test_a_cached_model_loads_without_the_hub(hub, outage, monkeypatch):
    wl.load("org/model")
    hub.requests.clear()
    hub.fault = lambda _: outage
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", outage == "offline")
    assert_same(wl.load("org/model"), TENSORS)
    assert len(hub.requests) == (outage != "offline")


def test_offline_a_partly_cached_model_gives_what_it_has_and_names_what_it_lacks(hub):
    wl.load("org/model", "layers.3")
    hub.fault = lambda _: 503
    assert sorted(wl.open("org/model")) == sorted(TENSORS)
    name = "layers.3.weight"
    assert_same(wl.load("org/model", name), {name: TENSORS[name]})
    with pytest.raises(wl.CheckpointError, match=f"{FIRST} is missing from the cache"):
        wl.load("org/model")


def test_a_stale_cache_is_brought_up_to_date_and_still_serves_offline(hub):
    wl.load("org/model")
    changed = TENSORS | {"layers.3.weight": NEWER["layers.3.weight"]}
    push(hub, changed)
    assert_same(wl.load("org/model"), changed)
    hub.fault = lambda _: 503
    assert_same(wl.load("org/model"), changed)


@pytest.mark.parametrize("cached", [[], "layers.3"])
def test_a_branch_that_moves_after_opening_is_an_error(hub, cached):
    wl.load("org/model", cached)
    checkpoint = wl.open("org/model")
    push(hub, NEWER)
    with pytest.raises(wl.CheckpointError, match="changed"):
        checkpoint.load()


def test_a_cached_shard_is_never_mixed_with_one_pushed_just_after_the_listing(hub):
    wl.load("org/model", "layers.3")
    hub.requests.clear()
    hub.fault = lambda number: push(hub, NEWER) if number == 2 else None
    with pytest.raises(wl.CheckpointError, match="changed on the hub"):
        wl.load("org/model")


def test_a_flaky_hub_still_gives_headers(hub):
    wl.open("org/model")
    hub.requests.clear()
    hub.fault = lambda number: {2: 503, 3: "drop", 5: "cut", 7: "cut"}.get(number)
    assert sorted(wl.open("org/model")) == sorted(TENSORS)


def test_an_unknown_model_or_mistyped_path_fails_after_one_request(hub):
    with pytest.raises(wl.CheckpointError, match="models/typo is not a file or folder here"):
        wl.open("models/typo")
    assert len(hub.requests) == 1


@pytest.mark.parametrize("path", ["./typo", "tests/b/c", "a/b/", "typo.safetensors"])
def test_what_cannot_be_a_hub_id_never_goes_to_the_hub(hub, path):
    with pytest.raises(wl.CheckpointError, match=r"missing|does not exist"):
        wl.open(path)
    assert hub.requests == []


def test_a_revision_without_the_scheme_gets_a_hint(hub):
    with pytest.raises(wl.CheckpointError, match="write hf://org/model@v2"):
        wl.open("org/model@v2")


def commit(hub, tensors):
    """As `push`, but the hub goes on serving the older commit."""
    hub.history[hub.commit] = shutil.copytree(hub.root, hub.root.with_name("older"))
    push(hub, tensors)


def test_an_open_checkpoint_stays_at_its_commit(hub):
    checkpoint = wl.open("org/model")
    commit(hub, NEWER)
    assert_same(checkpoint.load(), TENSORS)


def test_a_resolved_revision_loads_its_commit_and_leaves_the_branch_alone(hub):
    from huggingface_hub import HfApi

    pinned = HfApi().resolve_revision("org/model")
    commit(hub, NEWER)
    assert_same(wl.load("org/model"), NEWER)
    assert_same(wl.load("org/model", revision=pinned), TENSORS)
    assert_same(wl.load(f"hf://org/model@{pinned.resolved}"), TENSORS)
    hub.fault = lambda _: 503
    assert_same(wl.load("org/model"), NEWER)
    assert_same(wl.load("org/model", revision=pinned), TENSORS)


def test_the_hubs_client_finds_offline_what_a_load_fetched(hub):
    from huggingface_hub import hf_hub_download

    wl.load("org/model")
    with open(hf_hub_download("org/model", FIRST, local_files_only=True), "rb") as file:
        assert file.read() == (hub.root / FIRST).read_bytes()


def test_opening_a_newer_commit_leaves_the_cached_one_for_offline_use(hub):
    wl.load("org/model")
    commit(hub, NEWER)
    wl.open("org/model")
    hub.fault = lambda _: 503
    assert_same(wl.load("org/model"), TENSORS)


@pytest.mark.parametrize("cached", ["config.json", "model.safetensors.index.json", FIRST])
def test_one_503_does_not_fail_a_model_that_is_partly_cached(hub, cached):
    from huggingface_hub import hf_hub_download

    (hub.root / "config.json").write_text("{}")
    hf_hub_download("org/model", cached)
    hub.requests.clear()
    hub.fault = lambda number: 503 if number == 1 else None
    assert_same(wl.load("org/model"), TENSORS)


def test_a_rate_limit_is_waited_out(hub, monkeypatch):
    monkeypatch.setattr("weight_loader.sources.transport.pause", (pauses := []).append)
    hub.fault = lambda number: (429, {"RateLimit": '"api";r=0;t=200'}) if number == 1 else None
    assert_same(wl.load("org/model"), TENSORS)
    assert pauses == [201]


@pytest.mark.parametrize("status", [403, 503])
def test_a_download_that_is_refused_once_is_tried_again(hub, status):
    checkpoint = wl.open("org/model")
    hub.requests.clear()
    hub.fault = lambda number: status if number == 2 else None  # the first is a HEAD
    assert_same(checkpoint.load("norm"), {"norm.weight": TENSORS["norm.weight"]})


@pytest.mark.parametrize("moved", [False, True])
def test_a_gated_model_loads_from_a_cache_that_was_copied_without_links(hub, moved):
    wl.load("org/model")
    cache = hub.root.with_name("cache")
    shutil.copytree(cache.rename(cache.with_name("linked")), cache)
    if moved:
        commit(hub, NEWER)
    hub.gated = True
    assert_same(wl.load("org/model"), TENSORS)


def test_a_gated_model_that_is_not_cached_asks_for_a_login(hub):
    hub.gated = True
    with pytest.raises(wl.CheckpointError, match=r"HTTP 401.*hf auth login"):
        wl.open("org/model")


def test_shards_download_side_by_side_and_the_first_is_read_before_the_last_arrives(
    hub, monkeypatch
):
    together, first_is_read, send_file = threading.Barrier(2), threading.Event(), Hub.send_file

    def held(self, path, headers):
        if self.command == "GET":
            together.wait(10)
            late.append(path.name == SECOND and first_is_read.wait(10))
        send_file(self, path, headers)

    checkpoint, late, loaded = wl.open("org/model"), [], {}
    monkeypatch.setattr(Hub, "send_file", held)
    for name, tensor in checkpoint.stream(staging_bytes=1 << 14):
        loaded[name] = tensor
        first_is_read.set()
    assert_same(loaded, TENSORS)
    assert late == [False, True]


def test_a_model_is_not_written_until_every_shard_has_arrived(hub):
    checkpoint = wl.open("org/model")
    (hub.root / SECOND).unlink()
    views = {name: torch.zeros_like(tensor) for name, tensor in TENSORS.items()}
    with pytest.raises(wl.CheckpointError, match=SECOND):
        checkpoint.load_into(views, staging_bytes=1 << 14)
    assert not any(view.any() for view in views.values())


@pytest.mark.parametrize("start", ["", "hf://"])
@pytest.mark.parametrize("path", ["unet", "unet/", "unet/model.safetensors.index.json", "a/b.bin"])
def test_a_subfolder_or_a_file_can_be_named_and_then_loads_offline(hub, start, path):
    write_shards(hub.root / "unet", NEWER)
    (hub.root / "a").mkdir()
    torch.save(NEWER, hub.root / "a/b.bin")
    assert_same(wl.load(f"{start}org/model/{path}"), NEWER)
    assert cached_shards(hub) == []
    hub.fault = lambda _: 503
    assert_same(wl.load(f"{start}org/model/{path}"), NEWER)


def test_one_file_of_a_repository_serves_as_an_adapter(hub):
    factors = {"layers.0.lora_A.weight": torch.ones(2, 128)}
    factors["layers.0.lora_B.weight"] = torch.ones(128, 2)
    (hub.root / "styles").mkdir()
    local = write_file(hub.root / "styles/ink.safetensors", factors)
    loaded = wl.load(hub.root, lora="org/model/styles/ink.safetensors")
    assert_same(loaded, wl.load(hub.root, lora=local))


@pytest.mark.parametrize("path", ["vae", "vae/model.safetensors", "../other"])
def test_a_path_that_the_repository_lacks_is_named(hub, path):
    with pytest.raises(wl.CheckpointError, match=f"org/model/{path} is missing.*nearest names"):
        wl.open(f"org/model/{path}")


def test_from_pretrained_sends_its_token_with_every_request(hub):
    shutil.rmtree(hub.root)
    (model := tiny("llama")).save_pretrained(hub.root)
    assert_same(wl.from_pretrained("org/model", token="hf_own").state_dict(), model.state_dict())
    assert {headers["Authorization"] for *_, headers in hub.requests} == {"Bearer hf_own"}
