import socket

import pytest
import torch

from tests.support import layers, randn, run_python, write_file, write_shards

pytestmark = pytest.mark.resources


@pytest.mark.parametrize("world", [2, 4])
def test_ranks_read_only_their_part(tmp_path, world):
    tensors = layers(20, 33) | {
        "wide.weight": randn(1001, 1003),
        "experts": randn(3, 301, 257, dtype=torch.bfloat16),
        "ids": torch.arange(3),
        "scalar": torch.tensor(1.5),
        "empty": torch.empty(0, 3),
    }
    write_shards(tmp_path / "model", tensors, 3)
    factors = {"lora_A": randn(4, 1003, seed=1), "lora_B": randn(1001, 4, seed=2)}
    write_file(
        tmp_path / "lora.safetensors",
        {f"transformer.wide.{k}.weight": t for k, t in factors.items()},
    )
    torch.save(
        {"a": randn(90, 70).T, "b": randn(500, 9), "c": randn(9, 8, 7).permute(2, 0, 1)},
        tmp_path / "views.pt",
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run_python(
        "from torch.distributed.run import main; main()",
        *(f"--nproc-per-node={world}", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"),
        *(f"--master-port={port}", "-m", "tests.execute.on_ranks", tmp_path),
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
    )
    assert len(list(tmp_path.glob("passed*"))) == world - 1
