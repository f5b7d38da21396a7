"""Real SGLang servers, against its default loader and against PEFT."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.sglang.checkpoints import EXPERTS, UNFIT, write_changed, write_folders
from tests.engines.sglang.serving import ADMIN_KEY, Server, answer_of, question
from tests.engines.vllm.oracle import (
    assert_answers_as,
    distance,
    load_model,
    with_adapters,
    write_adapter,
)
from tests.engines.vllm.serving import download
from tests.engines.vllm.tiny import PROMPT, TOKENS, write_model
from tests.support import SMOL

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
quick = pytest.mark.sglang_quick

ACTIVE, ADAPTERS = "/v1/weight_loader/active", "/v1/weight_loader/adapters"
CHECKPOINT, CHECKPOINTS = "/v1/weight_loader/checkpoint", "/v1/weight_loader/checkpoints"
FROM_DISK = "/update_weights_from_disk"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def started(tiny, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with Server(tiny.steps / "a", log, enable_metrics=True, **tiny.variables) as server:
        server.first = server.wait().complete(PROMPT, TOKENS), checksums(server)
        yield server


@pytest.fixture
def server(started):
    started.swap({})
    started.succeed("PUT", CHECKPOINT, {"name": "a"})
    return started


def checksums(server):
    """Of every parameter, on each rank."""
    status, reply = server.admin("/weights_checker", {"action": "raw_checksum"})
    assert status == 200 and all(len(rank["checksums"]) > 8 for rank in reply["ranks"]), reply
    return [rank["checksums"] for rank in reply["ranks"]]


def ask(server, tokens=TOKENS):
    """What the header says, the reply, and how many tokens came from the radix cache."""
    with server.send("POST", "/generate", question(PROMPT, tokens)) as sent:
        header, reply = json.loads(sent.headers["X-Weight-Loader"]), json.load(sent)
    assert sent.status == 200, reply
    return header, answer_of(reply), reply["meta_info"]["cached_tokens"]


def assert_serves(server, tiny, checkpoint, *adapters):
    """The first reply after a change owes nothing to the cache. The second does."""
    model = with_adapters(tiny.models[checkpoint], *(tiny.adapters / name for name in adapters))
    for is_cached in (False, True):
        header, reply, cached = ask(server)
        assert header == {"checkpoint": checkpoint, "adapters": dict.fromkeys(adapters, 1)}
        assert bool(cached) == is_cached
        assert_answers_as(model, PROMPT, reply)
    return reply


def from_disk(server, folder, **more):
    return server.admin(FROM_DISK, {"model_path": str(folder)} | more)


def assert_unfit_ones_change_nothing(server, tiny):
    before = ask(server)[:2], checksums(server)
    for name, cause in UNFIT.items():
        status, reply = server.request("PUT", CHECKPOINT, {"name": name})
        assert status == 400 and re.search(cause, reply["error"]["message"])
        for load_format in (None, "auto"):
            status, reply = from_disk(server, tiny.steps / name, load_format=load_format)
            assert status == 400 and re.search(cause, reply["message"])
    assert (ask(server)[:2], checksums(server)) == before


@quick
def test_a_tiny_llama_answers_as_with_the_default_loader(tiny, started, tmp_path):
    with Server(tiny.steps / "a", tmp_path / "log", "auto", **tiny.variables) as default:
        assert started.first == (default.wait().complete(PROMPT, TOKENS), checksums(default))
        status, reply = default.request("PUT", ACTIVE, {"plain": 1})
        assert status == 409 and "--load-format weight_loader" in reply["error"]["message"]
        status, reply = from_disk(default, tiny.steps / "lacking", load_format="weight_loader")
        assert status == 400 and "--load-format weight_loader" in reply["message"]
    assert re.search(r"weight_loader loaded .* GB/s\); this rank read", started.log.read_text())


@quick
@pytest.mark.hub
def test_smollm2_answers_as_with_the_default_loader(tmp_path):
    with (
        Server(download(SMOL), tmp_path / "default.log", "auto") as default,
        Server(download(SMOL), tmp_path / "log") as ours,
    ):
        assert ours.wait().complete(PROMPT[:16], TOKENS) == default.wait().complete(
            PROMPT[:16], TOKENS
        )


@pytest.mark.hub
def test_smollm2_takes_a_dora_as_peft_does_and_returns_to_the_base(tmp_path):
    folder, adapters, prompt = download(SMOL), tmp_path / "adapters", PROMPT[:16]
    adapters.mkdir()
    with Server(folder, tmp_path / "log", WEIGHT_LOADER_ADAPTERS=adapters) as server:
        write_adapter(model := load_model(folder), adapters / "dora", 0, use_dora=True)
        base = server.wait().complete(prompt, TOKENS)
        server.swap({"dora": 1})
        adapted = server.complete(prompt, TOKENS)
        assert_answers_as(with_adapters(model, adapters / "dora"), prompt, adapted)
        server.swap({})
        assert server.complete(prompt, TOKENS) == base != adapted


@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        pytest.param(
            "qwen3_moe", EXPERTS | {"num_key_value_heads": 2}, {"tp_size": 2}, marks=quick
        ),
        ("qwen3_moe", EXPERTS, {"tp_size": 2, "ep_size": 2}),
        ("qwen3_moe", EXPERTS, {}),
        ("mixtral", {"num_local_experts": 4}, {}),
        ("llama", {"tie_word_embeddings": True}, {"tp_size": 2}),
    ],
    ids=["qwen3_moe-tp2", "qwen3_moe-ep2", "qwen3_moe", "mixtral", "llama-tp2"],
)
def test_mixtures_and_two_ranks_get_the_default_loaders_parameters(tmp_path, kind, sizes, settings):
    steps = tmp_path / "steps"
    for seed in (0, 1):
        write_model(steps / str(seed), kind, seed, shard="200KB", **sizes)
    with (
        Server(steps / "0", tmp_path / "default.log", "auto", **settings) as default,
        Server(steps / "0", tmp_path / "log", WEIGHT_LOADER_CHECKPOINTS=steps, **settings) as ours,
    ):
        first = checksums(ours.wait())
        assert first == checksums(default.wait()) and len(first) == settings.get("tp_size", 1)
        assert from_disk(default, steps / "1")[0] == 200
        ours.succeed("PUT", CHECKPOINT, {"name": "1"})
        assert checksums(ours) == checksums(default) != first
        if "ep_size" not in settings:  # with which SGLang runs no forward pass on a CPU
            assert ours.complete(PROMPT, TOKENS) == default.complete(PROMPT, TOKENS)


@quick
def test_each_swap_matches_peft_with_the_radix_cache_on(tiny, server):
    replies = []
    for adapters in ((), ("plain",), ("dora",), ()):
        strengths = dict.fromkeys(adapters, 1)
        assert server.swap(strengths) == {"active": strengths}
        replies.append(assert_serves(server, tiny, "a", *adapters))
    assert replies[3] == replies[0] and checksums(server) == server.first[1]
    assert min(distance(replies[1], replies[other]) for other in (0, 2)) > 0.05


@quick
def test_both_routes_take_a_checkpoint_keep_the_adapter_and_refuse_an_unfit_one(tiny, server):
    assert server.succeed("PUT", CHECKPOINT, {"name": "b"}) == {"active": "b"}
    assert_serves(server, tiny, "b")
    assert_unfit_ones_change_nothing(server, tiny)
    server.swap({"dora": 1})
    assert from_disk(server, tiny.steps / "c", weight_version="7")[0] == 200
    assert_serves(server, tiny, "c", "dora")
    assert server.succeed("GET", "/model_info")["weight_version"] == "7"
    assert server.succeed("GET", CHECKPOINTS)["active"] == "c"
    assert_unfit_ones_change_nothing(server, tiny)
    server.swap({})
    assert_serves(server, tiny, "c")


def test_each_reply_under_load_is_wholly_the_model_that_its_header_names(tiny, server):
    stop, replies = threading.Event(), []
    arrived = threading.Semaphore(0)

    def client():
        while not stop.is_set():
            replies.append(ask(server, 12))
            arrived.release()

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client) for _ in range(8)]
        try:
            for turn in range(20):
                name = "abc"[turn % 3]
                if turn % 4 == 1:
                    server.succeed("PUT", CHECKPOINT, {"name": name})
                elif turn % 4 == 3:
                    assert from_disk(server, tiny.steps / name)[0] == 200
                else:
                    server.swap([{"plain": 1}, {"dora": 1}, {}][turn % 3])
                while arrived.acquire(blocking=False):
                    pass
                assert arrived.acquire(timeout=120)
        finally:
            stop.set()
    for done in clients:
        done.result()
    seen = {}
    for header, reply, _ in replies:
        first = seen.setdefault((header["checkpoint"], *header["adapters"]), reply)
        assert reply[0] == first[0] and distance(first, reply) < 2e-3
    assert len(seen) >= 6
    for (checkpoint, *adapters), reply in seen.items():
        folders = [tiny.adapters / name for name in adapters]
        assert_answers_as(with_adapters(tiny.models[checkpoint], *folders), PROMPT, reply)


def test_sglangs_own_update_clears_the_cache_as_soon_as_the_last_request_ends(tiny, server):
    with ThreadPoolExecutor(4) as pool:
        for name in "bc" * 15:
            running = [pool.submit(ask, server, 4) for _ in range(4)]
            status, reply = from_disk(server, tiny.steps / name)
            assert status == 200, reply
            for request in running:
                request.result()


def test_the_routes_refuse_and_report(tiny, server):
    assert server.succeed("GET", ADAPTERS) == {"adapters": ["dora", "plain"], "active": {}}
    for path, body, status in (
        (ACTIVE, {"other": 1}, 404),
        (ACTIVE, {"plain": "much"}, 400),
        (CHECKPOINT, {"name": "../steps/b"}, 404),
        (f"{CHECKPOINT}?timeout=-1", {"name": "b"}, 400),
    ):
        assert server.request("PUT", path, body)[0] == status
    named = question(PROMPT, 1) | {"model": "dora"}
    assert server.request("POST", "/generate", named)[0] == 409
    for method, path, body in (
        *(("GET", ADAPTERS, None), ("GET", CHECKPOINTS, None), ("POST", "/generate", named)),
        *(("PUT", ACTIVE, {"plain": 1}), ("PUT", CHECKPOINT, {"name": "b"})),
    ):
        assert server.request(method, path, body, key="wrong")[0] == 401
    assert_serves(server, tiny, "a")
    server.swap({"dora": 1})
    assert server.request("POST", "/generate", named)[0] == 200
    with server.send("GET", "/metrics/") as sent:
        metrics = sent.read().decode()
    assert 'weight_loader_active_adapter{name="dora"} 1.0' in metrics
    assert "sglang:prompt_tokens_total" in metrics


def test_an_adapter_that_would_untie_the_head_is_refused(tiny, server):
    folder = write_adapter(tiny.models["a"], tiny.adapters / "head", 2, modules_to_save=["lm_head"])
    try:
        status, reply = server.request("PUT", ACTIVE, {"head": 1})
    finally:
        folder.rename(tiny.adapters / ".head")
    assert status in (400, 409) and "lm_head" in reply["error"]["message"], reply
    assert checksums(server) == server.first[1]


def test_a_change_gives_up_on_a_long_request_and_changes_nothing(tiny, server):
    with server.send("POST", "/generate", question(PROMPT, 360) | {"stream": True}) as stream:
        stream.readline()
        assert server.request("PUT", f"{ACTIVE}?timeout=0", {"plain": 1})[0] == 503
        assert ask(server)[0]["adapters"] == {}
        server.swap({"plain": 1})
        last = [line for line in stream if line.startswith(b"data: {")][-1]
    assert_answers_as(tiny.models["a"], PROMPT, answer_of(json.loads(last[6:])))


@pytest.mark.parametrize("mode", ["abort", "retract"])
def test_a_trainer_can_pause_update_and_continue(tiny, server, mode):
    server.swap({"plain": 1})
    assert server.admin("/pause_generation", {"mode": mode})[0] == 200
    with ThreadPoolExecutor(1) as pool:
        try:
            waiting = pool.submit(ask, server)
            assert server.request("PUT", ACTIVE, {})[0] == 409
            assert from_disk(server, tiny.steps / "lacking")[0] == 400
            assert from_disk(server, tiny.steps / "b")[0] == 200
        finally:
            assert server.admin("/continue_generation")[0] == 200
    header, reply, _ = waiting.result()
    assert header == {"checkpoint": "b", "adapters": {"plain": 1}}
    assert_answers_as(with_adapters(tiny.models["b"], tiny.adapters / "plain"), PROMPT, reply)


@pytest.mark.parametrize("replicas", [{"tp_size": 2}, {"dp_size": 2}], ids=["tp2", "dp2"])
def test_two_ranks_change_together(tiny, tmp_path, replicas):
    with Server(tiny.steps / "a", tmp_path / "log", **replicas, **tiny.variables) as server:
        server.wait().swap({"dora": 1})
        for name, change in (
            ("b", lambda: server.request("PUT", CHECKPOINT, {"name": "b"})),
            ("c", lambda: from_disk(server, tiny.steps / "c")),
        ):
            assert change()[0] == 200
            model = with_adapters(tiny.models[name], tiny.adapters / "dora")
            for _ in range(4):  # replicas take turns
                assert_answers_as(model, PROMPT, ask(server)[1])
        assert_unfit_ones_change_nothing(server, tiny)


def test_the_command_finds_the_plugin_in_each_of_its_processes(tiny, tmp_path):
    """With only an admin's key, which then guards our routes."""
    extra = json.dumps({"lora": str(tiny.adapters / "dora"), "threads": 2})
    settings = {"model_loader_extra_config": extra, "api_key": None} | tiny.variables
    with Server(tiny.steps / "a", tmp_path / "log", spawn=True, **settings) as server:
        assert ask(server.wait())[0] == {"checkpoint": None, "adapters": {"dora": 1}}
        assert server.request("PUT", CHECKPOINT, {"name": "b"})[0] == 401
        assert server.request("PUT", CHECKPOINT, {"name": "b"}, ADMIN_KEY)[0] == 200
        assert_serves(server, tiny, "b", "dora")


def failure_of(folder, log, **settings):
    with Server(folder, log, **settings) as server, pytest.raises(RuntimeError, match="not start"):
        server.wait()
    return log.read_text()


@pytest.mark.parametrize(
    ("lacking", "named"),
    [
        ("model.layers.1.self_attn.k_proj.weight", "layers.1.self_attn.qkv_proj.weight"),
        ("model.norm.weight", "model.norm.weight"),
    ],
)
def test_a_checkpoint_that_lacks_a_weight_stops_the_start(tiny, tmp_path, lacking, named):
    folder = write_changed(tiny.steps / "a", tmp_path / "model", {lacking: None})
    assert re.search(
        f"lacks weights for the model's .*{named}", failure_of(folder, tmp_path / "log")
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_loader_extra_config": '{"thread": 2}'}, "has no key 'thread'"),
        ({"WEIGHT_LOADER_ADAPTERS": "/no/such/folder"}, "which is no folder"),
        ({"WEIGHT_LOADER_ADAPTERS": ".", "tokenizer_worker_num": 2}, "--tokenizer-worker-num 1"),
    ],
)
def test_a_wrong_setting_stops_the_start(tiny, tmp_path, settings, cause):
    assert cause in failure_of(tiny.steps / "a", tmp_path / "log", **settings)
