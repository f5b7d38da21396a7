"""Kills `convert` in forks of one process, and prints what each kill left at the destination."""

import itertools
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import torch

import weight_loader as wl
from tests.export.outputs import snapshot
from tests.support import layers, write_shards


def convert_in_fork(source, dest, kill_after=None):
    if (child := os.fork()) == 0:
        status = 1
        try:
            wl.convert(source, dest, dtype="f16", max_shard_size="200kB", overwrite=True)
            status = 0
        finally:
            os._exit(status)
    started = time.perf_counter()
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)
    return time.perf_counter() - started


def opens(path):
    try:
        wl.open(path)
    except wl.CheckpointError:
        return False
    return True


def main(root):
    torch.set_num_threads(1)
    source, dest = write_shards(root / "source", layers(8, 256)), root / "outputs" / "model"
    (source / "config.json").write_text('{"dtype": "bfloat16"}')
    older = write_shards(root / "older", layers(seed=1), 3)
    pristine, old = snapshot(source), snapshot(older)
    longest = convert_in_fork(source, dest)
    new, chance, kills = snapshot(dest), random.Random(0), 0
    for turn in itertools.count():
        shutil.rmtree(dest, ignore_errors=True)
        if turn % 2:
            shutil.copytree(older, dest)
        convert_in_fork(source, dest, chance.uniform(0, longest))
        found = snapshot(dest) if dest.exists() else None
        assert found in (new, old if turn % 2 else None)
        assert snapshot(source) == pristine
        drafts = [path for path in dest.parent.iterdir() if path != dest]
        assert not any(map(opens, [dest.parent, *drafts]))
        print("new" if found == new else "draft" if drafts else "old")
        # Aim at the moments that matter, however busy the machine is.
        longest *= 0.9 if found == new else 1.03
        if (kills := kills + (found != new)) == 50:
            break
    convert_in_fork(source, dest)
    assert not [path for path in dest.parent.iterdir() if path != dest]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
