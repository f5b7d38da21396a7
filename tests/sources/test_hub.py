import pytest

import weight_loader as wl
from tests.sources.server import Hub, isolate, serving
from tests.support import assert_same, layers, write_shards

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
