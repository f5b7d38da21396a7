"""`sglang.Engine`, and SGLang's other ways to write weights. Each test has a process of its own."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch.distributed as dist

import weight_loader as wl
from tests.engines.sglang.checkpoints import DOWN, UNFIT, write_folders
from tests.engines.sglang.serving import SETTINGS, answer_of, in_own_process, question
from tests.engines.vllm.oracle import assert_answers_as, with_adapters
from tests.engines.vllm.tiny import PROMPT, TOKENS, write_model
from weight_loader.engines.sglang import activate, active, update

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("tiny"))


@contextmanager
def running(folder, extra=None, **settings):
    import sglang

    ours = {"load_format": "weight_loader", "model_loader_extra_config": json.dumps(extra or {})}
    engine = sglang.Engine(model_path=str(folder), **SETTINGS | ours | settings)
    try:
        yield engine
    finally:
        engine.shutdown()


def reply(engine):
    return answer_of(engine.generate(**question(PROMPT, TOKENS)))


def assert_is(engine, model, *adapters):
    assert_answers_as(with_adapters(model, *adapters), PROMPT, reply(engine))


@pytest.mark.parametrize("keep", ["host", "disk"])
@in_own_process
def test_an_engine_swaps_and_updates(tiny, tmp_path, keep):
    dora, plain = tiny.adapters / "dora", tiny.adapters / "plain"
    with running(tiny.steps / "a", {"keep": keep}) as engine:
        base = reply(engine)
        activate(engine, plain)
        assert_is(engine, tiny.models["a"], plain)
        activate(engine, None)
        assert (reply(engine), active(engine)) == (base, {})
        activate(engine, {dora: 1})
        for name, cause in UNFIT.items():
            with pytest.raises((wl.MismatchError, wl.CheckpointError), match=cause):
                update(engine, tiny.steps / name)
            assert not engine.update_weights_from_disk(str(tiny.steps / name))[0]
        assert_is(engine, tiny.models["a"], dora)
        update(engine, tiny.models["b"].state_dict())
        assert_is(engine, tiny.models["b"], dora)
        assert engine.update_weights_from_disk(str(tiny.steps / "c"))[0]
        assert_is(engine, tiny.models["c"], dora)
        assert active(engine) == {str(dora): 1}
        activate(engine, None)
        assert_is(engine, tiny.models["c"])


@pytest.mark.parametrize("keep", ["host", "disk"])
@in_own_process
def test_tensors_from_a_trainer_become_the_base_and_never_meet_an_adapter(tiny, tmp_path, keep):
    plain, tensors = tiny.adapters / "plain", list(tiny.models["b"].state_dict().items())
    with running(tiny.steps / "a", {"keep": keep}) as engine:
        activate(engine, plain)
        for is_taken, why in (engine.begin_weight_update(), engine.update_weights_from_ipc({})):
            assert not is_taken and "Swap to the base first" in why
        assert not engine.update_weights_from_tensor(tensors)[0]
        assert_is(engine, tiny.models["a"], plain)

        activate(engine, None)
        assert engine.begin_weight_update()[0]
        for change in (lambda: activate(engine, plain), lambda: update(engine, tiny.steps / "c")):
            with pytest.raises(wl.AdapterError, match="end_weight_update"):
                change()
        assert engine.update_weights_from_tensor(tensors)[0] and engine.end_weight_update()[0]
        activate(engine, plain)
        assert_is(engine, tiny.models["b"], plain)
        activate(engine, None)
        assert_is(engine, tiny.models["b"])


@in_own_process
def test_so_do_those_that_come_through_a_process_group(tiny, tmp_path):
    from sglang.srt.utils import init_custom_process_group

    plain, tensors = tiny.adapters / "plain", tiny.models["b"].state_dict()
    listing = list(tensors), ["float32"] * len(tensors), [list(t.shape) for t in tensors.values()]

    def train(listener):  # a store that opened its own socket would listen on every interface
        options = {"master_listen_fd": listener.fileno(), "wait_for_workers": False}
        store = dist.PrefixStore("rl", dist.TCPStore(*listener.getsockname(), 2, True, **options))
        group = init_custom_process_group(
            "gloo", world_size=2, rank=0, store=store, group_name="rl"
        )
        for tensor in tensors.values():
            group.broadcast(tensor, 0).wait()
        return group

    with running(tiny.steps / "a", {"keep": "host"}) as engine:
        trainer = ThreadPoolExecutor(1).submit(
            train, listener := socket.create_server(("127.0.0.1", 0))
        )
        assert engine.init_weights_update_group(*listener.getsockname(), 1, 2, "rl", "gloo")[0]
        activate(engine, plain)
        assert not engine.update_weights_from_distributed(*listing, "rl")[0]
        assert_is(engine, tiny.models["a"], plain)
        activate(engine, None)
        assert engine.begin_weight_update()[0]
        assert engine.update_weights_from_distributed(*listing, "rl")[0]
        assert engine.end_weight_update()[0] and trainer.result()
        activate(engine, plain)
        assert_is(engine, tiny.models["b"], plain)
        activate(engine, None)
        assert_is(engine, tiny.models["b"])


@in_own_process
def test_released_weights_take_no_change_until_they_are_resumed(tiny, tmp_path):
    dora = tiny.adapters / "dora"
    with running(tiny.steps / "a", {"keep": "host", "lora": str(dora)}) as engine:
        engine.release_memory_occupation(["weights"])
        with pytest.raises(wl.AdapterError, match="released"):
            activate(engine, None)
        assert "released" in engine.update_weights_from_disk(str(tiny.steps / "b"))[1]
        engine.resume_memory_occupation(["weights"])
        assert engine.update_weights_from_disk(str(tiny.steps / "b"))[0]
        assert_is(engine, tiny.models["b"], dora)
        activate(engine, None)
        assert_is(engine, tiny.models["b"])


@in_own_process
def test_a_lora_that_is_fused_on_load_from_another_source_survives_an_update(tiny, tmp_path):
    dora = tiny.adapters / "dora"
    shutil.copy(tiny.steps / "a/config.json", tmp_path)
    with running(tmp_path, {"lora": str(dora), "source": str(tiny.steps / "b")}) as engine:
        assert_is(engine, tiny.models["b"], dora)
        with pytest.raises(wl.AdapterError, match='add "keep"'):
            activate(engine, None)
        assert engine.update_weights_from_disk(str(tiny.steps / "c"))[0]
        assert_is(engine, tiny.models["c"], dora)


@in_own_process
def test_a_pipeline_takes_only_sglangs_own_update(tiny, tmp_path):
    old, new = (write_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    with running(tmp_path / "0", pp_size=2) as engine:
        assert_is(engine, old)
        with pytest.raises(wl.AdapterError, match="--pp-size 1"):
            update(engine, tmp_path / "1")
        tensors = new.state_dict()
        wl.save({name: tensors[name] for name in tensors if name != DOWN}, tmp_path / "lacking")
        assert not engine.update_weights_from_disk(str(tmp_path / "lacking"))[0]
        assert_is(engine, old)
        assert engine.update_weights_from_disk(str(tmp_path / "1"))[0]
        assert_is(engine, new)


@in_own_process
def test_a_fault_on_one_rank_leaves_both_on_one_model_or_serves_nothing(tiny, tmp_path):
    from sglang.srt.runtime_context import get_parallel

    from weight_loader.live import weights

    finish, faults = weights._finish, tmp_path / "faults"

    def finish_and_fail(*arguments):  # the schedulers are forked, and so they have it too
        finish(*arguments)
        if get_parallel().tp_rank == 1 and (left := int(faults.read_text())):
            faults.write_text(str(left - 1))
            raise MemoryError("injected")

    faults.write_text("0")
    weights._finish, dora = finish_and_fail, tiny.adapters / "dora"
    with running(tiny.steps / "a", {"keep": "host", "lora": str(dora)}, tp_size=2) as engine:
        assert active(engine)
        faults.write_text("1")
        with pytest.raises(wl.WeightLoaderError, match="injected"):
            update(engine, tiny.steps / "b")
        faults.write_text("1")
        assert "injected" in engine.update_weights_from_disk(str(tiny.steps / "b"))[1]
        assert_is(engine, tiny.models["a"], dora)

        faults.write_text("3")
        assert "a mixture" in engine.update_weights_from_disk(str(tiny.steps / "b"))[1]
        for call in (lambda: reply(engine), lambda: activate(engine, None)):
            with pytest.raises(wl.WeightLoaderError, match="a mixture"):
                call()
        assert engine.update_weights_from_disk(str(tiny.steps / "c"))[0]
        assert_is(engine, tiny.models["c"], dora)


@pytest.mark.parametrize(
    "absent",
    [
        "sglang.srt.configs.load_config:LoadConfig._verify_load_format",
        "sglang.srt.managers.scheduler:Scheduler.handle_rpc_request",
    ],
)
@in_own_process
def test_a_version_that_cannot_be_hooked_says_so(tmp_path, absent):
    import pkgutil

    from sglang.srt.configs.load_config import LoadConfig, LoadFormat
    from sglang.srt.plugins import load_plugins

    owner, _, name = absent.rpartition(".")
    delattr(pkgutil.resolve_name(owner), name)
    load_plugins()
    choose = LoadConfig if hasattr(LoadConfig, "_verify_load_format") else LoadFormat
    choose("auto")
    with pytest.raises(Exception, match=rf"cannot hook into SGLang 1\.0\.1 .*{name}"):
        choose("weight_loader")
