"""Our loader against SGLang's default one, parameter by parameter, with no server."""

import re
from functools import partial
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

import weight_loader as wl
from tests.engines.sglang.checkpoints import EXPERTS
from tests.engines.sglang.serving import in_own_process
from tests.engines.vllm import layouts
from tests.engines.vllm.tiny import write_model
from tests.support import assert_same
from weight_loader.engines.serving.rank import rank_of
from weight_loader.engines.serving.updates import Updates

ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ROUTED |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4, "moe_layer_freq": 1}
LATENT |= {"rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 256}}
LATENT |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "gpt2": {},
    "gpt_bigcode": {},
    "opt": {"ffn_dim": 192, "word_embed_proj_dim": 128},
    "phi3": {},
    "gemma2": {"head_dim": 32, "hidden_act": "gelu_pytorch_tanh"},
    "gemma3_text": {"head_dim": 32},
    "olmo2": {},
    "cohere": {},
    "granite": {},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": EXPERTS,
    "qwen3_next": EXPERTS | HYBRID,
    "glm4_moe": ROUTED | {"head_dim": 32},
    "deepseek_v3": ROUTED | LATENT,  # which copies on threads, and derives weights from others
}
# Whole checkpoints, of which SGLang's own loader passes over a part without an error.
MISREAD = {("llama", "block_fp8"): "no scales", ("moe", "awq"): "experts.w13_weight"}
# And those that it cannot build on a CPU.
LEFT_OUT = {*MISREAD, ("llama", "packed_int4"), ("moe", "packed_int4"), ("moe", "modelopt_w4a16")}


def loaded(config, load_format):
    return tensors_of(loaded_model(config, load_format))


def loaded_model(config, load_format):
    from tests.engines.sglang.building import new_model

    model, load = new_model(config, load_format)
    for parameter in model.parameters():  # padding is never loaded
        parameter.data.reshape(-1).view(torch.uint8).zero_()
    load()
    return model


def tensors_of(model):
    derived = {
        f"{path}.{name}": value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }
    return {name: tensor.detach() for name, tensor in (model.state_dict() | derived).items()}


def assert_loads_alike_and_misses_no_tensor(folder, **settings):
    from tests.engines.sglang.building import set_up

    config = set_up(folder, **settings)
    assert_same(loaded(config, "weight_loader"), loaded(config, "auto"))
    file = folder / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    taken = []
    for lacking in (name for name in stored if not re.search(r"\.0\.|experts\.[23]\.", name)):
        save_file({name: tensor for name, tensor in stored.items() if name != lacking}, file)
        try:
            loaded(config, "weight_loader")
            taken.append(lacking)
        except wl.MismatchError as error:
            assert "lacks weights" in str(error)
    # Calibration leaves no input scale for an expert that it never reached, and the parts of a
    # packed layer each bring the same g_idx.
    optional = re.compile(r"input_scale|(q|k|v|gate|up)_proj.g_idx")
    assert all(map(optional.search, taken)), taken


@pytest.mark.parametrize("kind", ARCHITECTURES)
@in_own_process
def test_an_architecture_loads_alike_and_any_missing_tensor_stops_it(tmp_path, kind):
    write_model(tmp_path / "model", kind, **ARCHITECTURES[kind])
    assert_loads_alike_and_misses_no_tensor(tmp_path / "model")


@pytest.mark.parametrize("kind", ARCHITECTURES)
@in_own_process
def test_an_update_leaves_nothing_that_was_derived_from_the_old_weights(tmp_path, kind):
    from tests.engines.sglang.building import reload, set_up

    write_model(folder := tmp_path / "model", kind, **ARCHITECTURES[kind])
    config, file = set_up(folder), folder / "model.safetensors"
    model = loaded_model(config, "weight_loader")
    new = {name: tensor + torch.rand_like(tensor) for name, tensor in load_file(file).items()}
    updates = Updates(rank_of(model), None, config.dtype, 1, partial(reload, model))
    updates.stage_now(partial(updates.stage_tensors, "new", new, True))
    updates.commit()
    file.unlink()
    save_file(new, file)
    assert_same(tensors_of(model), loaded(config, "auto"))


@pytest.mark.parametrize(
    ("kind", "layout"),
    [pair for pair in product(("llama", "moe"), layouts.LAYOUTS) if pair not in LEFT_OUT],
)
@in_own_process
def test_so_does_a_quantised_layout_up_to_its_repacking(tmp_path, kind, layout):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    DefaultModelLoader.postprocess_weights = staticmethod(lambda *_: None)  # it needs kernels
    folder = layouts.write(tmp_path / "model", kind, layout)
    assert_loads_alike_and_misses_no_tensor(folder, dtype="float16" if layout == "awq" else "auto")


@in_own_process
def test_a_swap_into_a_quantised_model_is_refused_with_the_reason(tmp_path):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    from tests.engines.sglang.building import set_up

    DefaultModelLoader.postprocess_weights = staticmethod(lambda *_: None)
    config = set_up(layouts.write(tmp_path / "model", "llama", "channel_fp8"))
    with pytest.raises(wl.AdapterError, match=r"is quantised .* --enable-lora"):
        rank_of(loaded_model(config, "weight_loader")).stage([])


@pytest.mark.parametrize(("kind", "layout"), MISREAD)
@in_own_process
def test_a_layout_that_sglang_misreads_is_refused(tmp_path, kind, layout):
    from tests.engines.sglang.building import set_up

    config = set_up(layouts.write(tmp_path / "model", kind, layout), dtype="float16")
    with pytest.raises(wl.MismatchError, match=MISREAD[kind, layout]):
        loaded(config, "weight_loader")
