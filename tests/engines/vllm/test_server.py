"""Real vLLM servers, on real models. Each start takes a minute, so the tests share them."""

import json
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import safetensors
import transformers

from tests.engines.vllm.oracle import (
    assert_answers_as,
    distance,
    load_model,
    with_adapters,
    write_adapter,
)
from tests.engines.vllm.serving import KEY, Server, download
from tests.support import make_cold

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

ACTIVE, ADAPTERS = "/v1/weight_loader/active", "/v1/weight_loader/adapters"
TEXT = "The keeper climbed the stairs of the lighthouse, lit the lamp, and wrote in his log. " * 8
TOKENS = 6
# The model, its ranks, and what the second adapter has that vLLM's own LoRA refuses.
SETUPS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, {"modules_to_save": ["lm_head"]}),
    "gpt2-on-2-ranks": ("openai-community/gpt2", 2, {"use_dora": True, "bias": "all"}),
}


def default_loaders_reply(folder, ranks, prompt):
    task = json.dumps([str(folder), ranks, prompt, TOKENS])
    command = [sys.executable, "-m", "tests.engines.vllm.offline", task]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return json.loads(re.search("reply: (.*)", done.stdout)[1])


def mask_bytes(weights):
    """GPT-2 stores its causal masks, which vLLM passes over."""
    with safetensors.safe_open(weights, "pt") as file:
        masks = [name for name in file.keys() if name.endswith(".attn.bias")]  # noqa: SIM118
        return sum(file.get_tensor(name).nbytes for name in masks)


@pytest.fixture(
    scope="module", params=["smollm2", pytest.param("gpt2-on-2-ranks", marks=pytest.mark.slow)]
)
def served(request, tmp_path_factory):
    name, ranks, special = SETUPS[request.param]
    root = tmp_path_factory.mktemp("served")
    # A copy, so that it is cold and only this server reads it.
    folder, adapters = shutil.copytree(download(name), root / "model"), root / "adapters"
    weights = folder / "model.safetensors"
    make_cold(weights)
    adapters.mkdir()
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(TEXT + "Then")["input_ids"]
    arguments = ["--load-format", "weight_loader", "--dtype", "float32", "-tp", ranks]
    arguments += ["--enable-prefix-caching", "--enable-prompt-tokens-details"]
    with (
        ThreadPoolExecutor(1) as meanwhile,
        Server(folder, root / "log", *arguments, WEIGHT_LOADER_ADAPTERS=adapters) as server,
    ):
        default = meanwhile.submit(default_loaders_reply, download(name), ranks, prompt)
        model = load_model(download(name))
        write_adapter(model, adapters / "a", 1)
        write_adapter(model, adapters / "b", 2, **special)
        server.wait()
        yield SimpleNamespace(
            server=server,
            default=default,
            ranks=ranks,
            adapters=adapters,
            model=model,
            prompt=prompt,
            size=weights.stat().st_size,
            unused=mask_bytes(download(name) / "model.safetensors"),
            first=server.complete(prompt, TOKENS),
        )
    shutil.rmtree(root)


@pytest.fixture
def server(served):
    yield served.server
    served.server.swap({})


def cached_tokens(server, prompt):
    body = {"model": "model", "prompt": prompt, "max_tokens": 1}
    usage = server.succeed("POST", "/v1/completions", body)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.vllm_quick
def test_it_answers_as_the_default_loader_does(served):
    assert list(served.first) == served.default.result()


@pytest.mark.vllm_quick
def test_the_ranks_together_read_a_cold_checkpoint_once(served):
    pattern = r"weight_loader loaded ([\d.]+) MB .* read ([\d.]+) MB \((.+)\)"
    lines = re.findall(pattern, served.server.log.read_text())
    assert len(lines) == served.ranks
    for loaded, _, path in lines:
        assert float(loaded) * 1e6 == pytest.approx(served.size, rel=0.01)
        assert "direct" in path or "buffered" in path
    together = sum(float(read) for _, read, _ in lines) * 1e6
    assert 0.99 < together / (served.size - served.unused) < 1.1


@pytest.mark.vllm_quick
def test_swaps_match_peft_and_end_where_they_began(served, server):
    prompt = served.prompt
    assert_answers_as(served.model, prompt, served.first)
    for name in ("a", "b"):
        assert cached_tokens(server, prompt) > 0  # the last weights' keys are there to go stale
        assert server.swap({name: 1}) == {"active": {name: 1}}
        listing = server.succeed("GET", ADAPTERS)
        assert listing == {"adapters": ["a", "b"], "active": {name: 1}}
        reply = server.complete(prompt, TOKENS)
        assert_answers_as(with_adapters(served.model, served.adapters / name), prompt, reply)
        assert distance(reply, served.first) > 0.02
    server.swap({})
    assert server.complete(prompt, TOKENS) == served.first


@pytest.mark.vllm_quick
def test_an_adapter_rewritten_under_its_name_takes_effect(served, server):
    server.swap({"a": 1})
    old = server.complete(served.prompt, TOKENS)
    folder = write_adapter(served.model, served.adapters / "a", 3)
    server.swap({"a": 1})
    new = server.complete(served.prompt, TOKENS)
    assert_answers_as(with_adapters(served.model, folder), served.prompt, new)
    assert distance(old, new) > 0.02


def test_each_reply_under_load_is_wholly_one_adapters(served, server):
    prompt, mixes, alone = served.prompt[:12], [{"a": 1}, {"a": -0.5}, {}], []
    for mix in mixes:
        server.swap(mix)
        alone.append(server.complete(prompt, TOKENS))
    stop = threading.Event()

    def client():
        replies = []
        while not stop.is_set():
            replies.append(server.complete(prompt, TOKENS))
        return replies

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client) for _ in range(8)]
        try:
            for turn in range(20):
                server.swap(mixes[turn % 3])
        finally:
            stop.set()
    seen = set()
    for reply in (reply for client in clients for reply in client.result()):
        # A batch sums in another order than a lone request does.
        (only,) = (n for n, one in enumerate(alone) if distance(one, reply) < 2e-3)
        assert reply[0] == alone[only][0]
        seen.add(only)
    assert seen == {0, 1, 2}


def test_concurrent_swaps_take_turns(served, server):
    mixes = [{"a": strength} for strength in (0.25, 0.5, 0.75, 1)]
    with ThreadPoolExecutor(4) as pool:
        assert [reply["active"] for reply in pool.map(server.swap, mixes)] == mixes
    reply, last = server.complete(served.prompt, TOKENS), server.succeed("GET", ADAPTERS)["active"]
    server.swap({})
    server.swap(last)
    assert last in mixes and server.complete(served.prompt, TOKENS) == reply


def test_a_client_that_hangs_up_does_not_leave_the_server_paused(served, server):
    head = f"PUT {ACTIVE} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.complete, served.prompt, 40)
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(f'{head}Content-Length: 8\r\n\r\n{{"a": 1}}'.encode())
            time.sleep(0.3)
        assert len(running.result()[0]) == 40
    deadline = time.monotonic() + 60
    while server.succeed("GET", ADAPTERS)["active"] != {"a": 1}:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert distance(server.complete(served.prompt, TOKENS), served.first) > 0.02


def test_a_bad_request_gets_the_cause_and_changes_nothing(served, server):
    server.swap({"a": 0.5})
    before = server.complete(served.prompt, TOKENS)
    outside = shutil.copytree(served.adapters / "a", served.adapters.parent / "outside")
    cut = shutil.copytree(outside, served.adapters / "cut")
    (cut / "adapter_model.safetensors").write_bytes(b"\xff" * 9)
    try:
        for body, status, cause in [
            ({"cut": 1}, 400, "adapter_model.safetensors"),
            ({"absent": 1}, 404, "no adapter named 'absent'"),
            ({"../outside": 1}, 404, "no adapter named"),
            ({str(outside): 1}, 404, "no adapter named"),
            ({"a": "1"}, 400, "must be a number"),
            ({"a": True}, 400, "must be a number"),
            (b'{"a": NaN}', 400, "must be finite"),
            (["a"], 400, "this is a list"),
            (b"{", 400, "Send a JSON"),
        ]:
            answer = server.request("PUT", ACTIVE, body)
            assert answer[0] == status and cause in answer[1]["error"]["message"], (body, answer)
    finally:
        shutil.rmtree(cut)
    assert server.request("PUT", ACTIVE, {}, key="wrong")[0] == 401
    assert server.request("GET", ADAPTERS, key="wrong")[0] == 401
    assert server.succeed("GET", ADAPTERS)["active"] == {"a": 0.5}
    assert distance(server.complete(served.prompt, TOKENS), before) < 1e-4
