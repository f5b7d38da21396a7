import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import weight_loader as wl
from tests.lora.handmade import Net, factors, fused, state, write_peft
from tests.support import assert_same

pytestmark = pytest.mark.timeout(60)
FACTORS = {"a": factors(seed=1), "b": factors(("down", "square"), seed=2)}


@pytest.fixture
def served(tmp_path):
    model = Net()
    swapper = wl.LoraSwapper(model)
    for name, tensors in FACTORS.items():
        swapper.add(name, write_peft(tmp_path / name, tensors))
    return model, swapper


def wait_until_queued(swapper, count):
    while len(swapper._gate._waiting) < count:
        time.sleep(0.001)


def test_eight_threads_never_see_mixed_weights(served, tmp_path):
    model, swapper = served
    base = state(model)
    expected = {None: base} | {name: fused(base, (t, 1)) for name, t in FACTORS.items()}

    def client(number):
        for turn in range(40):
            choice = list(expected)[(number + turn * (number % 3)) % 3]
            with swapper.use(choice):
                time.sleep(0)
                assert_same(state(model), expected[choice])
            if number == 0 and turn % 4 == 0:
                swapper.add("a", tmp_path / "a")
            if number == 1 and turn % 4 == 0:
                with swapper.updating():
                    assert_same(state(model), base)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(8)))


def test_requests_for_the_active_adapter_run_together(served):
    together = threading.Barrier(4, timeout=30)

    def client(_):
        with served[1].use("a"):
            return together.wait()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(client, range(4))) == [0, 1, 2, 3]


def test_a_waiting_swap_goes_before_later_requests_for_the_active_adapter(served):
    swapper, order = served[1], []

    def client(name):
        with swapper.use(name):
            order.append(name)

    with ThreadPoolExecutor(3) as pool, swapper.use("a"):
        for count, name in enumerate("bab", 1):
            pool.submit(client, name)
            wait_until_queued(swapper, count)
        with swapper.use("a"):  # a nested request does not queue behind them
            assert not order
    assert order == ["b", "b", "a"]


def test_whatever_would_wait_for_its_own_thread_raises(served, tmp_path):
    swapper = served[1]
    swaps = [
        lambda: swapper.activate("b"),
        lambda: swapper.use(None).__enter__(),
        lambda: swapper.updating().__enter__(),
        lambda: swapper.add("a", tmp_path / "b"),
        lambda: swapper.remove("a"),
    ]
    with swapper.use("a"):
        for swap in swaps:
            with pytest.raises(RuntimeError, match="inside use"):
                swap()
        swapper.add("c", tmp_path / "b")
    with swapper.updating():
        for swap in swaps:
            with pytest.raises(wl.AdapterError, match="inside updating"):
                swap()
    assert swapper.active == {"a": 1}


def test_an_adapter_removed_while_a_request_waits_fails_only_that_request(served):
    swapper = served[1]
    with ThreadPoolExecutor(1) as pool, swapper.use("a"):
        waiting = pool.submit(swapper.activate, "b")
        wait_until_queued(swapper, 1)
        swapper.remove("b")
    with pytest.raises(wl.AdapterError, match="no adapter named 'b'"):
        waiting.result()
    swapper.activate(None)
    assert swapper.active == {}


def tokens(swapper, name):
    with swapper.use(name):
        for _ in range(2):
            with swapper.use(name):  # does not queue behind a waiting swap, on any thread
                active = dict(swapper.active)
            yield active


def test_a_generator_holds_its_block_whichever_thread_advances_it(served):
    swapper = served[1]
    first, second = tokens(swapper, "a"), tokens(swapper, "b")
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        assert one.submit(next, first).result() == {"a": 1}
        waiting = one.submit(next, second)
        wait_until_queued(swapper, 1)
        assert other.submit(list, first).result() == [{"a": 1}]
        assert waiting.result() == {"b": 1}
        del second  # dropping it ends the block
        other.submit(swapper.activate, None).result()


def test_a_block_is_still_nested_behind_a_wrapper_or_a_generator(served):
    swapper = served[1]

    @contextmanager
    def wrapper():
        with ExitStack() as stack:
            yield stack.enter_context(swapper.use("a"))

    def refused():
        with pytest.raises(wl.AdapterError, match="inside use"):
            swapper.activate("b")

    def request():
        with wrapper():
            refused()
        for _ in tokens(swapper, "a"):
            refused()
        swapper.use("a")(refused)()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(request).result()


def test_async_requests_take_turns_on_one_event_loop(served):
    model, swapper = served
    expected = {name: fused(state(model), (t, 1)) for name, t in FACTORS.items()}

    async def request(name):
        async with swapper.use(name):
            await asyncio.sleep(0.001)
            async with swapper.use(name):
                assert_same(state(model), expected[name])
            with pytest.raises(wl.AdapterError, match="inside use"):
                await swapper.use(None).__aenter__()

    async def serve():
        await asyncio.gather(*map(request, "abab" * 10))

    asyncio.run(serve())


def test_a_cancelled_request_leaves_only_when_its_swap_has_ended(served, monkeypatch):
    swapper, started, may_end = served[1], threading.Event(), threading.Event()
    switch = swapper._switch
    monkeypatch.setattr(swapper, "_switch", lambda *a: (started.set(), may_end.wait(), switch(*a)))

    async def request(name):
        async with swapper.use(name):
            await asyncio.sleep(0.01)
            return swapper.active

    async def serve():
        tasks = [asyncio.create_task(request(name)) for name in ("a", "b", None)]
        await asyncio.to_thread(started.wait)
        with pytest.raises(wl.AdapterError):  # it would stop the loop that it waits for
            swapper.activate("b")
        tasks[0].cancel(), tasks[1].cancel()
        await asyncio.wait(tasks[:2])
        may_end.set()
        return await tasks[2]

    assert asyncio.run(serve()) == {}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_requests(served):
    swapper = served[1]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, stream := tokens(swapper, "a")).result()
        if (child := os.fork()) == 0:
            try:
                swapper.activate("b")
            finally:
                os._exit(swapper.active != {"b": 1})
        assert os.waitpid(child, 0)[1] == 0
        stream.close()
