"""The time that vLLM takes to fill a new model's parameters, with each of its loaders."""

import json
import os
import statistics
import sys
import tempfile
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import data, report, targets
from benchmarks.filling import OURS, Case, Sample, alternate, timed_load
from benchmarks.process import call_fresh
from benchmarks.targets import Target

BASELINE = "baseline"
CASES = ("cold", "cached", "mixture")
_RUNAI = "runai_streamer"
# Each contender's load format, and its environment.
_PEERS = {
    "default": ("auto", {}),
    _RUNAI: (_RUNAI, {}),
    f"{_RUNAI}, buffered": (
        _RUNAI,
        {"RUNAI_STREAMER_FS_STRATEGY": "io_uring_buffered,sync_buffered"},
    ),
}
_LAYERS, _EXPERTS, _HIDDEN, _INNER, _VOCABULARY = 24, 128, 256, 64, 1024


def loading(
    folder: Path, trials: int, root: Path, wanted: Collection[str]
) -> tuple[dict[str, str], list[Target]]:
    """Where BENCH_BASELINE names a built checkout of another commit, that loads too."""
    baseline = Path(named).resolve() if (named := os.environ.get("BENCH_BASELINE")) else None
    cases = [
        Case(name, write_mixture(root) if name == "mixture" else folder, is_cold=name == "cold")
        for name in CASES
        if name in wanted
    ]
    os.environ["VLLM_PLUGINS"] = ""  # each trial imports the version that it measures
    config_of(folder)  # sets the allocator and the thread counts that its workers inherit
    samples = call_fresh(partial(_trials, cases, trials, baseline), spawn=True)

    rows, met = [], []
    names = list(samples[cases[-1].name])
    for case, own in samples.items():
        seconds = {name: statistics.median(s.seconds for s in each) for name, each in own.items()}
        speedup = min(seconds[peer] for peer in _PEERS if peer in seconds) / seconds[OURS]
        overhead = max(sample.overhead for sample in own[OURS]) / 2**20
        rows.append([case, *(report.figure(seconds.get(name)) for name in names)])
        rows[-1] += [report.figure(speedup, "x"), report.figure(overhead)]
        met.append(Target(f"{case}, against the faster peer", speedup, targets.VLLM_SPEEDUPS[case]))
        met.append(Target(f"{case}, peak", overhead, targets.LOAD_OVERHEAD_MIB, " MiB", True))
        if case == "cached":
            gain = seconds[BASELINE] / seconds[OURS] if baseline else None
            met.append(Target(f"cached, against the {BASELINE}", gain, targets.VLLM_OVER_COPYING))
    header = ["case", *names, "speed-up", "our peak beyond the model, MiB"]
    return {"Loading the weights, in seconds": report.table(header, rows)}, met


def write_mixture(root: Path) -> Path:
    """A Qwen3-MoE of 9,435 tensors, nearly all of 32 KiB."""
    inner, square, table = (_INNER, _HIDDEN), (_HIDDEN, _HIDDEN), (_VOCABULARY, _HIDDEN)
    layer = {f"self_attn.{part}_proj": square for part in "qkvo"}
    layer |= {f"self_attn.{part}_norm": (_HIDDEN // 2,) for part in "qk"}
    layer |= {f"{part}_layernorm": (_HIDDEN,) for part in ("input", "post_attention")}
    layer["mlp.gate"] = _EXPERTS, _HIDDEN
    for expert in range(_EXPERTS):
        parts = {"gate": inner, "up": inner, "down": inner[::-1]}
        layer |= {f"mlp.experts.{expert}.{part}_proj": shape for part, shape in parts.items()}
    shapes = {"model.embed_tokens": table, "model.norm": (_HIDDEN,), "lm_head": table}
    shapes |= {f"model.layers.{n}.{k}": shape for n in range(_LAYERS) for k, shape in layer.items()}
    folder = root / "qwen3-moe"
    data.generate(folder, {f"{name}.weight": shape for name, shape in shapes.items()}, shards=1)
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "vocab_size": _VOCABULARY,
        "hidden_size": _HIDDEN,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_experts": _EXPERTS,
        "moe_intermediate_size": _INNER,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def config_of(folder: Path) -> Any:
    from vllm import EngineArgs

    settings = {"enforce_eager": True, "max_model_len": 512, "skip_tokenizer_init": True}
    return EngineArgs(str(folder), **settings).create_engine_config()


_configs: dict[Path, Any] = {}  # made once, and inherited by each trial


def _trials(
    cases: list[Case], trials: int, baseline: Path | None
) -> dict[str, dict[str, list[Sample]]]:
    from vllm.model_executor.model_loader.utils import get_model_architecture

    for folder in {case.folder for case in cases}:
        _configs[folder] = config_of(folder)
        get_model_architecture(_configs[folder].model_config)  # imported here, not in each trial
    samples, trial = {}, partial(_trial, baseline=baseline)
    for case in cases:
        names = [*_PEERS, *([BASELINE] if baseline and not case.is_cold else [])]
        samples[case.name] = alternate(case, names, trials, trial)
    return samples


def _trial(case: Case, name: str, baseline: Path | None) -> Sample:
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = _configs[case.folder]
    config.load_config.load_format, environment = _PEERS.get(name, (OURS, {}))
    os.environ.update(environment)
    if name not in _PEERS:
        _register(baseline if name == BASELINE else Path(__file__).resolve().parents[1])
    with (
        tempfile.TemporaryDirectory() as scratch,
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
    ):
        init_distributed_environment(1, 0, f"file://{scratch}/ranks", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        return timed_load(case, model, partial(loader.load_weights, model, config.model_config))


def _register(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    from weight_loader.engines.vllm import plugin

    if not Path(plugin.__file__).is_relative_to(checkout):
        raise RuntimeError(f"{checkout} holds no weight_loader, or another was imported first.")
    plugin.register()
