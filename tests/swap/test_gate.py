import threading
import time
from concurrent.futures import ThreadPoolExecutor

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
