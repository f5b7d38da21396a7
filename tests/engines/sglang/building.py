"""SGLang's models with no scheduler around them. A process can be set up for only one."""

from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.model_execution import (
    ModelRole,
    model_role_scope,
    resolve_model_execution_configs,
)
from sglang.srt.configs.update_config import adjust_config_with_unaligned_cpu_tp
from sglang.srt.distributed import bootstrap
from sglang.srt.model_loader.loader import DefaultModelLoader, get_model_loader
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import (
    SpawnRanks,
    install_model_execution_configs,
    publish,
)
from sglang.srt.server_args import ServerArgs

from tests.engines.sglang.serving import SETTINGS

_CPU = DeviceConfig("cpu")


def set_up(folder, **settings):
    """Returns the model's configuration, in the checkpoint's own dtype."""
    load_plugins()
    arguments = ServerArgs(model_path=str(folder), **SETTINGS | {"dtype": "auto"} | settings)
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    config = ModelConfig.from_server_args(arguments)
    bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=0)
    bootstrap.init_layer_runtime(model_config=config)
    install_model_execution_configs(resolve_model_execution_configs({ModelRole.TARGET: config}))
    return adjust_config_with_unaligned_cpu_tp(config, LoadConfig(), 1)


def new_model(config, load_format, **extra):
    """A model that is not loaded yet, and the call that loads it."""
    loader = get_model_loader(LoadConfig(load_format, model_loader_extra_config=extra))
    with model_role_scope(ModelRole.TARGET):
        model = loader.construct_model(model_config=config, device_config=_CPU)

    def load():
        with model_role_scope(ModelRole.TARGET):
            loader.load_weights(model=model, model_config=config, device_config=_CPU)

    return model, load


def reload(model, tensors):
    with model_role_scope(ModelRole.TARGET):
        DefaultModelLoader.load_weights_and_postprocess(model, tensors, _CPU.device)
