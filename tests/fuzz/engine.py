"""Feeds mutated files to a parser. It may give the right tensors or one of our errors, no more."""

import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import weight_loader as wl

_EDGES = (0, 1, 0x7F, 0x80, 0xFF)


@dataclass(frozen=True)
class Target:
    """To add one, put it in a module of this package as TARGETS, and list that in __main__.py."""

    name: str
    # Valid inputs. It is given an empty folder, which `run` then gets too.
    seeds: Callable[[Path], list[bytes]]
    # Writes an input into the folder, loads it, and asserts what it can about the result.
    run: Callable[[bytes, Path], None]
    needs: tuple[str, ...] = ()  # optional modules
    cases: int = 300  # that the test suite runs


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 3, 8))):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        size = rng.choice((1, 1, 2, 4, 8, 32))
        match rng.randrange(8):
            case 0 | 1:
                bit = 1 << rng.randrange(8)
                data[at : at + 1] = bytes(byte ^ bit for byte in data[at : at + 1])
            case 2:
                data[at : at + 1] = rng.randbytes(1)
            case 3:
                data[at : at + size] = bytes([rng.choice(_EDGES)]) * size
            case 4:
                data[at : at + size] = data[other : other + size]
            case 5:
                data[at:at] = data[other : other + size] * rng.choice((1, 1, 100))
            case 6:
                del data[at : at + size]
            case 7:
                data[at : at + 1] = bytes(
                    (byte + rng.choice((1, -1))) % 256 for byte in data[at : at + 1]
                )
    return bytes(data)


def load_all(source):
    """Loads a checkpoint, and checks that it gives what it lists."""
    checkpoint = wl.open(source)
    tensors = checkpoint.load(threads=1)
    listed = {name: (info.dtype, info.shape) for name, info in checkpoint.items()}
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()} == listed
    return tensors


def survives(target, seeds, folder, case):
    """Runs one numbered case, the same each time. Whether it loaded; anything else is raised."""
    rng = random.Random(case)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            target.run(mutate(rng.choice(seeds), rng), folder)
    except wl.WeightLoaderError as error:
        assert "MemoryError" not in str(error), error
        return False
    except Exception as error:
        raise AssertionError(f"{target.name} fails on case {case}") from error
    return True
