"""A server's life in minutes: loads, deferred loads, swaps and updates, good and bad, under load.

    python -m tests.soak --seconds 300 [--device cuda:0]

Every result is compared bit for bit. Memory, mappings, descriptors and threads must not grow.
"""

import argparse
import ctypes
import gc
import os
import random
import re
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

import weight_loader as wl
from tests.lora.handmade import Net, factors, fused, state, write_peft
from tests.support import ON_DOUBLE, assert_same, open_resources, randn, write_file, write_shards

ADAPTERS = {"a": factors(("up", "down"), seed=1), "b": factors(("down", "square"), seed=2)}
CHOICES = [None, *ADAPTERS]
FEWEST_ROUNDS = 12  # so that a slow machine also takes each path
# Allocators' caches take about 20 MiB over the first hundred rounds. Nothing else may grow at all.
ALLOWED = {"resident MiB": 32, "mappings": 40}


class Served:
    """One model and its swapper, which last for the whole run."""

    def __init__(self, folder, device, keep, dice):
        self.folder, self.device, self.dice = folder, device, dice
        # With a tensor of 1 MiB, so that a leaked copy shows.
        self.bases = [state(Net(seed=n)) | {"table": randn(512, 512, seed=n)} for n in range(3)]
        self.files = [write_shards(folder / str(n), base) for n, base in enumerate(self.bases)]
        self.expected = {None: self.bases}
        for name, adapter in ADAPTERS.items():
            write_peft(folder / name, adapter)
            self.expected[name] = [fused(base, (adapter, 1)) for base in self.bases]
        self.unfit = self.write_unfit()
        self.model, self.number = wl.load(self.files[0], device=device), 0
        self.swapper = wl.LoraSwapper(self.model, self.files[0], keep)
        for name in ADAPTERS:
            self.swapper.add(name, folder / name)

    def write_unfit(self):
        good, poisoned = self.bases[1], self.bases[1]["table"].clone()
        poisoned[-1, -1] = torch.nan
        lacking = {name: tensor for name, tensor in good.items() if name != "up.bias"}
        kinds = [good, lacking, good | {"table": poisoned}, good | {"table": poisoned[1:]}]
        files = [write_file(self.folder / f"{n}.safetensors", one) for n, one in enumerate(kinds)]
        os.truncate(files[0], 100_000)
        return files

    def request(self, choice):
        """Returns the number of the one checkpoint that it saw."""
        with self.swapper.use(choice):
            seen = state(self.model)
        number = [torch.equal(seen["up.bias"], base["up.bias"]) for base in self.bases].index(True)
        assert_same(seen, self.expected[choice][number])
        return number

    def options(self):
        return {"io": self.dice.choice(["auto", "direct", "buffered"]), "device": self.device}

    def load(self):
        choice, number = self.dice.choice(CHOICES), self.dice.randrange(3)
        loaded = wl.load(self.files[number], lora=choice and self.folder / choice, **self.options())
        assert_same(loaded, self.expected[choice][number])

    def abandoned_stream(self):
        next(wl.open(self.files[0]).stream(staging_bytes=1 << 20, **self.options()))

    def deferred_load(self, fails=False):
        base = self.bases[number := self.dice.randrange(3)]
        packed, columns = (torch.zeros(*size, device=self.device) for size in [(48, 16), (512, 64)])
        with wl.open(self.files[number]).deferred() as weights:
            packed[:32].copy_(weights["up.weight"])
            packed[32:].copy_(weights["square.weight"])
            columns.copy_(weights["table"][:, 64:128])
            doubled = weights["down.weight"] * 2
            if fails:
                raise ZeroDivisionError
        assert_same(packed, torch.cat([base["up.weight"], base["square.weight"]]))
        assert_same(columns, base["table"][:, 64:128])
        assert_same(doubled, base["down.weight"] * 2)

    def abandoned_deferred_load(self):
        with suppress(ZeroDivisionError):
            self.deferred_load(fails=True)

    def swap(self):
        self.swapper.add(name := self.dice.choice(list(ADAPTERS)), self.folder / name)
        self.swapper.activate(self.dice.choice(CHOICES))

    def update(self):
        self.number = self.dice.randrange(3)
        self.swapper.update(self.dice.choice([self.files, self.bases])[self.number])

    def refused_update(self):
        with suppress(wl.CheckpointError, wl.MismatchError):
            self.swapper.update(file := self.dice.choice(self.unfit))
            raise AssertionError(f"{file} was taken")

    def timed_out_update(self):
        def update():
            with suppress(TimeoutError):
                self.swapper.update(self.files[self.number - 1], timeout=0)
                raise AssertionError("it did not wait for the request")

        with self.swapper.use(None), ThreadPoolExecutor(1) as pool:
            pool.submit(update).result()

    def round(self):
        """Takes every step once, while two clients send requests. Returns how many they sent."""
        steps = [self.load, self.abandoned_stream, self.deferred_load, self.abandoned_deferred_load]
        steps += [self.swap, self.update, self.refused_update, self.timed_out_update]
        stop = threading.Event()

        def client(dice):
            served = 0
            while not stop.wait(0.01):
                self.request(dice.choice(CHOICES))
                served += 1
            return served

        with ThreadPoolExecutor(2) as pool:
            clients = [pool.submit(client, random.Random(self.dice.random())) for _ in range(2)]
            try:
                for step in self.dice.sample(steps, len(steps)):
                    step()
                    assert self.request(self.dice.choice(CHOICES)) == self.number, step
            finally:
                stop.set()
        return sum(client.result() for client in clients)

    def rewind(self):
        """To one state, so that what it holds can be compared."""
        self.number = 0
        self.swapper.update(self.files[0])
        for name in ADAPTERS:
            self.swapper.add(name, self.folder / name)
        self.swapper.activate(None)


def soak(models, seconds, counts):
    """Returns what the process holds at the end."""
    end, fewest = time.monotonic() + seconds, counts["rounds"] + FEWEST_ROUNDS
    while counts["rounds"] < fewest or time.monotonic() < end:
        counts.update(rounds=len(models), requests=sum(model.round() for model in models))
    for model in models:
        model.rewind()
    levels = dict(zip(("descriptors", "threads"), open_resources(), strict=True))
    ctypes.CDLL(None).malloc_trim(0)  # each thread's arena keeps what it has freed
    resident = re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    levels["resident MiB"] = int(resident) >> 10
    levels["mappings"] = Path("/proc/self/maps").read_text().count("\n")
    if (device := models[0].device).type == "cuda":
        torch.cuda.synchronize(device)
        levels["bytes on the GPU"] = torch.cuda.memory_allocated(device)
        if ON_DOUBLE:
            import cuda_double

            levels["pinned bytes"] = cuda_double.counters()["pinned_bytes"]
    return levels


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    given, counts = parser.parse_args(), Counter()
    gc.disable()  # nothing may depend on the collector
    with tempfile.TemporaryDirectory() as folder:
        dice, keeps = random.Random(given.seed), ("auto", "host", "disk")
        models = [Served(Path(folder, keep), given.device, keep, dice) for keep in keeps]
        before = soak(models, given.seconds / 4, counts)  # caches fill
        after = soak(models, given.seconds * 3 / 4, counts)
    growth = {name: after[name] - before[name] for name in before}
    print(f"{counts['rounds']:,} rounds and {counts['requests']:,} requests. Growth: {growth}")
    return int(any(amount > ALLOWED.get(name, 0) for name, amount in growth.items()))


if __name__ == "__main__":
    raise SystemExit(main())
