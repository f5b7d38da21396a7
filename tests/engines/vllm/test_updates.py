"""Updates in real vLLM, on tiny models: offline, on two ranks, and on a server under load."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import vllm
from safetensors.torch import load_file, save_file

import weight_loader as wl
from tests.engines.vllm.offline import complete, running
from tests.engines.vllm.oracle import (
    assert_answers_as,
    distance,
    load_model,
    with_adapters,
    write_adapter,
)
from tests.engines.vllm.serving import KEY, Server
from tests.engines.vllm.tiny import PROMPT, TOKENS, write_model
from tests.support import ROOT
from weight_loader.engines.serving import reloading, updates
from weight_loader.engines.vllm import activate, active, update

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

DOWN = "model.layers.1.mlp.down_proj.weight"
CHECKPOINT, CHECKPOINTS = "/v1/weight_loader/checkpoint", "/v1/weight_loader/checkpoints"
UNFIT = {
    "lacking": "lacks .*down_proj",
    "resized": "down_proj.* has shape",
    "nan": "down_proj.* has 1 NaN",
    "cut": "cut short",
    "rope": "rope_theta",
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("updates")
    steps, settings = root / "steps", {"tie_word_embeddings": True, "attention_bias": True}
    models = {name: write_model(steps / name, seed=n, **settings) for n, name in enumerate("abc")}
    write_adapter(models["a"], root / "adapters/plain", 0)
    write_adapter(
        models["a"], root / "adapters/dora", 1, use_dora=True, modules_to_save=["lm_head"]
    )
    tensors = load_file(steps / "b/model.safetensors")
    poisoned = tensors[DOWN].clone()
    poisoned[-1, -1] = torch.nan  # in the last rank's part alone
    for name, down in {"lacking": None, "resized": tensors[DOWN][1:], "nan": poisoned}.items():
        changed = {n: t for n, t in (tensors | {DOWN: down}).items() if t is not None}
        save_file(changed, shutil.copytree(steps / "b", steps / name) / "model.safetensors")
    os.truncate(shutil.copytree(steps / "b", steps / "cut") / "model.safetensors", 100_000)
    config = shutil.copytree(steps / "b", steps / "rope") / "config.json"
    config.write_text(config.read_text().replace("10000.0", "500000.0"))
    return SimpleNamespace(steps=steps, adapters=root / "adapters", models=models)


def reply(llm):
    return complete(llm, PROMPT, TOKENS)


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    llm.reset_prefix_cache()


def assert_unfit_ones_change_nothing(llm, tiny):
    llm.reset_prefix_cache()
    before = reply(llm)
    for name, cause in UNFIT.items():
        with pytest.raises((wl.MismatchError, wl.CheckpointError), match=cause):
            update(llm, tiny.steps / name)
        with pytest.raises(Exception, match=cause):
            reload(llm, tiny.steps / name)
    llm.reset_prefix_cache()
    assert reply(llm) == before


@pytest.mark.parametrize("keep", ["host", "disk"])
def test_an_update_equals_a_fresh_start_and_keeps_the_adapter(tiny, keep):
    dora = tiny.adapters / "dora"
    with running(tiny.steps / "b", {"keep": keep, "lora": str(dora)}) as llm:
        fresh = reply(llm)
    with running(tiny.steps / "a", {"keep": keep, "lora": str(dora)}) as llm:
        assert_unfit_ones_change_nothing(llm, tiny)
        update(llm, tiny.steps / "b")  # with the last weights' keys in the prefix cache
        assert (reply(llm), active(llm)) == (fresh, {str(dora): 1})
        update(llm, {f"module.{n}": t for n, t in tiny.models["c"].state_dict().items()})
        assert_answers_as(with_adapters(tiny.models["c"], dora), PROMPT, reply(llm))
        activate(llm, None)
        assert_answers_as(tiny.models["c"], PROMPT, reply(llm))
        assert_unfit_ones_change_nothing(llm, tiny)
        reload(llm, tiny.steps / "a")
        llm.collective_rpc(inject, args=(0, "reload", 3))
        for call in (lambda: reload(llm, tiny.steps / "b"), lambda: reply(llm)):
            with pytest.raises(wl.WeightLoaderError, match=r"injected.*a mixture"):
                call()


def test_the_linear_layers_are_packed_while_the_old_ones_serve(tiny, monkeypatch):
    plain, commit = tiny.adapters / "plain", {}
    with running(tiny.steps / "a", {"keep": "host"}) as llm:
        call, pack = llm.collective_rpc, vllm._custom_ops.create_onednn_mm

        def call_and_look(method, args=()):
            if args[0].endswith("commit"):
                llm.reset_prefix_cache()
                commit.update(reply=reply(llm), packs=0)
                llm.reset_prefix_cache()
            return call(method, args=args)

        def count(*arguments):
            commit["packs"] = commit.get("packs", 0) + 1
            return pack(*arguments)

        monkeypatch.setattr(llm, "collective_rpc", call_and_look)
        monkeypatch.setattr("vllm._custom_ops.create_onednn_mm", count)
        activate(llm, plain)
        assert_answers_as(tiny.models["a"], PROMPT, commit["reply"])
        assert commit["packs"] == 0
        update(llm, tiny.steps / "b")
        assert_answers_as(with_adapters(tiny.models["a"], plain), PROMPT, commit["reply"])
        assert commit["packs"] <= 2  # the embedding and the head
        assert_answers_as(with_adapters(tiny.models["b"], plain), PROMPT, reply(llm))


@pytest.mark.parametrize("has_room", [True, False])
def test_repacked_experts_go_through_vllms_reload(tmp_path, has_room, monkeypatch):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    old, new = (
        write_model(tmp_path / str(seed), "qwen3_moe", seed, head_dim=32, **sizes)
        for seed in (0, 1)
    )
    adapter = write_adapter(old, tmp_path / "adapter", 0, target_modules=["q_proj", "o_proj"])
    monkeypatch.setattr(reloading, "fits_in_memory", lambda *_: has_room)
    with running(tmp_path / "0") as llm:
        activate(llm, adapter)
        update(llm, tmp_path / "1")
        assert_answers_as(with_adapters(new, adapter), PROMPT, reply(llm))
        (tmp_path / "1/model.safetensors").unlink()
        if has_room:
            update(llm, tmp_path / "0")
        else:
            with pytest.raises(wl.DeviceError, match="no way back"):
                update(llm, tmp_path / "0")
        activate(llm, None)
        assert_answers_as(old if has_room else new, PROMPT, reply(llm))


def inject(worker, rank, step, times):
    """On one rank, the next calls of this step fail, once they have done some of their work."""
    from weight_loader.engines.vllm import prepacked
    from weight_loader.live import staging, weights

    owner, name = {
        "read": (staging, "check_untouched"),
        "write ahead": (weights, "_finish"),
        "pack ahead": (prepacked.Prepacked, "pack_ahead"),
        "write": (weights, "_finish"),
        "repack": (prepacked.Prepacked, "repack"),
        "reload": (type(worker.get_model()), "load_weights"),
        "settle": (updates._InPlace, "settle"),
    }[step]
    real, left = getattr(owner, name), [times]

    def fail(*arguments):
        if step == "write" and threading.current_thread().name.startswith("weight_loader-stage"):
            return real(*arguments)
        if step == "reload":
            arguments = arguments[0], list(arguments[1])[:-8]
        real(*arguments)
        left[0] -= 1
        if not left[0]:
            setattr(owner, name, real)
        raise MemoryError("injected")

    if worker.rank == rank:
        setattr(owner, name, fail)


def test_a_fault_on_either_rank_leaves_both_on_one_model(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    dora, a, b = tiny.adapters / "dora", tiny.steps / "a", tiny.steps / "b"
    with running(a, {"keep": "host", "lora": str(dora)}, tensor_parallel_size=2) as llm:
        old = reply(llm)
        assert_unfit_ones_change_nothing(llm, tiny)
        for rank in (0, 1):
            for step in ("read", "write ahead", "pack ahead", "write", "repack", "reload"):
                llm.collective_rpc(inject, args=(rank, step, 1))
                with pytest.raises(Exception, match="injected"):
                    (reload if step == "reload" else update)(llm, b)
                llm.reset_prefix_cache()
                assert reply(llm) == old, (rank, step)
                activate(llm, dora)  # which packs the layers again, from their plain copies
                assert reply(llm) == old, (rank, step)
            for step in ("write ahead", "pack ahead", "write", "repack"):
                llm.collective_rpc(inject, args=(rank, step, 1))
                with pytest.raises(wl.WeightLoaderError, match="injected"):
                    activate(llm, None)
                llm.reset_prefix_cache()
                assert reply(llm) == old, (rank, step)

        # The plain copies are spoiled, but not the packed layers that serve.
        llm.collective_rpc(inject, args=(0, "write ahead", 2))
        for call in (lambda: update(llm, b), lambda: activate(llm, None)):
            with pytest.raises(wl.WeightLoaderError, match="a mixture"):
                call()
        llm.reset_prefix_cache()
        assert reply(llm) == old
        update(llm, a)

        llm.collective_rpc(inject, args=(1, "settle", 1))
        update(llm, b)
        assert_answers_as(with_adapters(tiny.models["b"], dora), PROMPT, reply(llm))

        llm.collective_rpc(inject, args=(1, "write", 3))
        for call in (lambda: update(llm, a), lambda: reply(llm), lambda: activate(llm, None)):
            with pytest.raises(wl.WeightLoaderError, match=r"injected.*a mixture"):
                call()
        update(llm, a)
        assert reply(llm) == old
        activate(llm, None)
        assert_answers_as(tiny.models["a"], PROMPT, reply(llm))


def start(tiny, log, name):
    arguments = ["--load-format", "weight_loader", "--dtype", "float32", "--skip-tokenizer-init"]
    folders = {"WEIGHT_LOADER_CHECKPOINTS": tiny.steps, "WEIGHT_LOADER_ADAPTERS": tiny.adapters}
    variables = folders | {"VLLM_SERVER_DEV_MODE": 1}  # for its own reload_weights
    return Server(tiny.steps / name, log, *arguments, "--enable-prefix-caching", **variables)


def ask(server, model="model", tokens=TOKENS):
    """The status, what the header says, and the reply."""
    body = {"model": model, "prompt": PROMPT, "max_tokens": tokens, "temperature": 0}
    body |= {"logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    with server.send(
        "POST", "/v1/completions", body | {"return_tokens_as_token_ids": True}
    ) as sent:
        header, answer = json.loads(sent.headers["X-Weight-Loader"]), json.load(sent)
    if sent.status == 200:
        answer = (
            answer["choices"][0]["token_ids"],
            answer["choices"][0]["logprobs"]["token_logprobs"],
        )
    return sent.status, header, answer


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with start(tiny, tmp_path_factory.mktemp("server") / "log", "a") as server:
        yield server.wait()


def test_each_reply_under_load_is_the_checkpoints_that_its_header_names(tiny, server, tmp_path):
    assert server.succeed("GET", CHECKPOINTS)["active"] is None
    stop = threading.Event()

    def client():
        replies = []
        while not stop.is_set():
            replies.append(ask(server))
        return replies

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client) for _ in range(8)]
        try:
            for turn in range(20):
                name = "abc"[(turn + 1) % 3]
                assert server.succeed("PUT", CHECKPOINT, {"name": name}) == {"active": name}
        finally:
            stop.set()
    seen = {}
    for status, header, answer in (one for client in clients for one in client.result()):
        assert status == 200, answer
        first = seen.setdefault(header["checkpoint"] or "a", answer)
        assert answer[0] == first[0] and distance(first, answer) < 2e-3
    for checkpoint, model in tiny.models.items():
        assert_answers_as(model, PROMPT, seen[checkpoint])

    server.succeed("PUT", CHECKPOINT, {"name": name})  # which empties the prefix cache
    with start(tiny, tmp_path / "log", name) as fresh:
        assert ask(server)[2] == ask(fresh.wait())[2]


def test_the_routes_refuse_and_report(tiny, server):
    server.succeed("PUT", CHECKPOINT, {"name": "b"})
    server.swap({"plain": 1})
    _, header, before = ask(server, "plain")
    assert header == {"checkpoint": "b", "adapters": {"plain": 1}}
    assert_answers_as(with_adapters(tiny.models["b"], tiny.adapters / "plain"), PROMPT, before)
    assert ask(server, "dora")[0] == 409
    for name, status in dict.fromkeys(UNFIT, 400).items() | {("../steps/a", 404), ("d", 404)}:
        assert server.request("PUT", CHECKPOINT, {"name": name})[0] == status
    assert server.request("PUT", CHECKPOINT, {"name": "a"}, key="wrong")[0] == 401
    assert server.request("GET", CHECKPOINTS, key="wrong")[0] == 401
    assert server.request("POST", "/v1/completions", {"model": "dora"}, key="wrong")[0] == 401
    assert distance(ask(server)[2], before) < 1e-4
    with server.send("GET", "/metrics") as sent:
        metrics = sent.read().decode()
    assert 'weight_loader_changes_total{kind="update",outcome="refused"} 5.0' in metrics
    assert 'weight_loader_active_checkpoint{name="b"} 1.0' in metrics
    assert "vllm:num_requests_running" in metrics
    server.swap({})


def test_vllms_own_reload_is_checked_and_named_in_replies(tiny, server):
    server.succeed("PUT", CHECKPOINT, {"name": "b"})
    ask(server)  # which fills the prefix cache
    for name, is_taken, served in (("lacking", False, "b"), ("c", True, "c")):
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(tiny.steps / name)}}
        with server.send("POST", "/collective_rpc", body) as sent:
            assert (sent.status == 200) == is_taken
        _, header, answer = ask(server)
        assert header["checkpoint"] == served
        assert_answers_as(tiny.models[served], PROMPT, answer)


def test_the_manuals_trainer_pushes_its_steps(tiny, server, tmp_path):
    page = (ROOT / "docs/updates.md").read_text()
    script = re.search(r"```python no-run\n(.*?)```", page, re.DOTALL)[1]
    # torchrun's store would listen on every interface.
    meeting = f'"gloo", "file://{tmp_path}/store", rank=int(os.environ["RANK"]), world_size=2'
    script = script.replace("init_process_group()", f"init_process_group({meeting})")
    arguments = tiny.steps / "a", tiny.steps, f"http://127.0.0.1:{server.port}"
    variables = os.environ | {"KEY": KEY, "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-c", script, *arguments]
    ranks = [subprocess.Popen(command, env=variables | {"RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    trained = load_model(tiny.steps / "a")
    dcp.load(trained.state_dict(), checkpoint_id=tiny.steps / "step-2", no_dist=True)
    _, header, answer = ask(server)
    assert header["checkpoint"] == "step-2"
    assert_answers_as(trained, PROMPT, answer)
    assert not torch.equal(trained.lm_head.weight, tiny.models["a"].lm_head.weight)
