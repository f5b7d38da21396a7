"""vLLM's models with no engine around them. As a script, it is one of two ranks."""

import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from tests.support import ON_DOUBLE, assert_same

DEVICE = torch.device("cuda:0" if current_platform.is_cuda() else "cpu")
LOADERS = ("auto", "weight_loader")

registry._run_in_subprocess = lambda function: function()  # each would import vLLM again


def config_of(folder, load_format, **settings):
    defaults = {"enforce_eager": True, "max_model_len": 128, "skip_tokenizer_init": True}
    arguments = EngineArgs(str(folder), load_format=load_format, **(defaults | settings))
    return arguments.create_engine_config()


@contextmanager
def configured(config, store, rank=0):
    """`store` is a file for the ranks to meet in."""
    ranks = config.parallel_config.tensor_parallel_size
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        init_distributed_environment(ranks, rank, f"file://{store}", 0, "gloo")
        ensure_model_parallel_initialized(ranks, 1, backend="gloo")
        init_workspace_manager(DEVICE)
        try:
            yield get_model_loader(config.load_config)
        finally:
            destroy_model_parallel()


def zeroed_model(loader, config):
    with DEVICE:
        model = loader.create_model(config, config.model_config)
    for parameter in model.parameters():  # padding is never loaded
        parameter.data.reshape(-1).view(torch.uint8).zero_()
    return model


def state_of(model):
    return {name: tensor.detach().cpu() for name, tensor in model.state_dict().items()}


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@contextmanager
def sending_only_its_parameters(model):
    import cuda_double

    cuda_double.reset_counters()
    yield
    counters = cuda_double.counters()
    sent = counters["h2d_pinned_bytes"] + counters["h2d_pageable_bytes"]
    held = sum(parameter.nbytes for parameter in model.parameters())
    assert sent <= 1.05 * held, (type(model), sent, held)


def compare(folder, store, rank=0, around=None, **settings):
    """Both loaders give the same parameters. `around(model)` is a context for our load."""
    states = []
    for load_format in LOADERS:
        config = config_of(folder, load_format, **settings)
        with configured(config, store, rank) as loader:
            model = zeroed_model(loader, config)
            if around and load_format != "auto":
                with around(model):
                    loader.load_weights(model, config.model_config)
            else:
                loader.load_weights(model, config.model_config)
            states.append(state_of(model))
    assert_same(states[1], states[0])


def _as_rank(rank, store, folders):
    from vllm.distributed import get_tp_group, parallel_state

    import weight_loader.devices.ranks as ranks

    received, all_to_all = [], ranks.Ranks.all_to_all

    def counting(self, incoming, *rest):
        received.append(incoming.nbytes)
        all_to_all(self, incoming, *rest)

    @contextmanager
    def counted(model):
        received.clear()
        before = bytes_read()
        with sending_only_its_parameters(model) if ON_DOUBLE else nullcontext():
            yield
        read = torch.tensor(bytes_read() - before)
        torch.distributed.all_reduce(read, group=get_tp_group().cpu_group)
        assert read < 1.1 * Path(folder, "model.safetensors").stat().st_size, (folder, read)
        assert 0 < sum(received) <= sum(tensor.nbytes for tensor in model.parameters()), folder

    ranks.Ranks.all_to_all = counting
    # Loading needs none of vLLM's own collectives.
    group = parallel_state.init_model_parallel_group
    parallel_state.init_model_parallel_group = lambda *args, **kwargs: group(
        *args, **kwargs | {"use_device_communicator": False}
    )
    settings = {"tensor_parallel_size": 2, "disable_custom_all_reduce": True}
    compare(folders[0], store, rank, **settings)  # so that no import is counted as a read
    for folder in folders:
        compare(folder, store, rank, counted, **settings)
        if "moe" in Path(folder).name:
            compare(folder, store, rank, counted, enable_expert_parallel=True, **settings)


if __name__ == "__main__":
    _as_rank(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
