"""Swap adapters, load with one, and generate, beside PEFT: rank 16 on every linear layer."""

import gc
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from huggingface_hub import snapshot_download

import weight_loader as wl
from benchmarks import arguments, host, machine, report, targets
from benchmarks.targets import Target
from benchmarks.trials import Comparison, Conditions, Result, Role, Sample

_RANK = 16
_NAMES = ("first", "second")
_SWAPS_PER_TRIAL = 3
_METHOD = (
    "Median of {trials} trial(s) (three times as many for swaps) after one rehearsal, contenders "
    "interleaved in one process, files cached. Two random adapters of rank 16 cover every linear "
    "layer of {model}, in {dtype} on {device}. A swap goes from one to the other; PEFT's is "
    "unmerge_adapter, set_adapter and merge_adapter. A load reads the model and the adapter and "
    "ends with a fused transformers model. After the clock, one adapted matrix of each result is "
    "checked against the fp64 answer. Generation is greedy, {tokens} tokens, one request."
)


@dataclass(frozen=True)
class Setup:
    model: Path
    adapters: dict[str, Path]
    device: str
    dtype: torch.dtype
    probe: str  # the matrix that is checked
    answers: dict[str, torch.Tensor]  # that matrix in fp64, with each adapter and with none ("")

    def theirs(self) -> Any:
        auto = transformers.AutoModelForCausalLM
        return auto.from_pretrained(self.model, dtype=self.dtype, device_map={"": self.device})

    def ours(self, **options: Any) -> Any:
        return wl.from_pretrained(self.model, dtype=self.dtype, device=self.device, **options)

    def holds(self, model: Any, adapter: str) -> bool:
        """Loosely, since PEFT's merges drift: nearer to this answer than to any other."""
        weight = model.get_submodule(self.probe).weight.detach().cpu().double()
        return adapter == min(self.answers, key=lambda name: (weight - self.answers[name]).norm())


# Does the timed work, and returns the check that follows the clock.
Step = Callable[[], Callable[[], bool]]
Contenders = Mapping[str, tuple[Role, Step]]


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.parser("lora", __doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--tokens", type=arguments.count, default=32)
    options = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        setup = _prepare(options.model, Path(scratch), options.device, options.dtype)
        swap = _compare("swap", _swaps(setup), setup, options.trials * _SWAPS_PER_TRIAL)
        load = _compare("load with an adapter", _loads(setup), setup, options.trials)
        generate = _compare("generate", _generators(setup, options.tokens), setup, options.trials)

    def milliseconds(comparison: Comparison) -> str:
        return report.comparison_table([comparison], lambda _, result: result.seconds * 1e3)

    rates = report.comparison_table([generate], lambda _, r: options.tokens / r.seconds)
    comparisons = [swap, load, generate]
    default = next((r for r in swap.finished("ours") if r.name == "weight_loader"), None)
    peers = swap.finished("peer")
    speedup = peers[0].seconds / default.seconds if default and peers else None
    copies = default.seconds / swap.finished("limit")[0].seconds if default else None
    report.write(
        options.out / "lora",
        {
            "Swapping one adapter for another, ms": milliseconds(swap),
            "Loading with an adapter, ms": milliseconds(load),
            "Tokens per second": rates.replace("vs hardware", "    vs base"),
        },
        comparisons,
        [
            Target("swap, against PEFT", speedup, targets.SWAP_SPEEDUP),
            Target("swap, over one copy", copies, targets.SWAP_COPIES, at_most=True),
            Target("load, against PEFT", load.against_peer, targets.LORA_LOAD_SPEEDUP),
        ],
        _METHOD.format(**vars(options)),
        machine.describe(setup.model),
    )
    return int(any(comparison.ours_failed for comparison in comparisons))


def _prepare(source: str, scratch: Path, device: str, dtype: str) -> Setup:
    wanted = ["*.json", "model*.safetensors"]
    folder = source if Path(source).is_dir() else snapshot_download(source, allow_patterns=wanted)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    probe = next(n for n, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    answers = {"": model.get_submodule(probe).weight.detach().double()}
    for seed, name in enumerate(_NAMES):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=_RANK, target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(model, config)
        adapted.save_pretrained(scratch / name, save_embedding_layers=False)
        answers[name] = (
            answers[""] + model.get_submodule(probe).get_delta_weight("default").detach()
        )
        model = adapted.unload()
    adapters = {name: scratch / name for name in _NAMES}
    return Setup(Path(folder), adapters, device, getattr(torch, dtype), probe, answers)


def _swaps(setup: Setup) -> Contenders:
    def alternating(model: Any, swap: Callable[[str], None]) -> Step:
        names = cycle(setup.adapters)

        def step() -> Callable[[], bool]:
            swap(name := next(names))
            return lambda: setup.holds(model, name)

        return step

    def ours(**options: Any) -> Step:
        swapper = wl.LoraSwapper(model := setup.ours(), **options)
        for name, folder in setup.adapters.items():
            swapper.add(name, folder)
        return alternating(model, swapper.activate)

    adapted = peft.PeftModel.from_pretrained(
        base := setup.theirs(), setup.adapters["first"], "first"
    )
    adapted.load_adapter(setup.adapters["second"], "second")
    adapted.merge_adapter()

    def swap_with_peft(name: str) -> None:
        adapted.unmerge_adapter()
        adapted.set_adapter(name, inference_mode=True)
        adapted.merge_adapter()

    layers = setup.ours().base_model.modules()
    weights = [layer.weight.detach() for layer in layers if isinstance(layer, torch.nn.Linear)]
    source = torch.cat([weight.flatten() for weight in weights])
    target = torch.zeros_like(source)

    def copy() -> Callable[[], bool]:
        target.copy_(source)
        return lambda: torch.equal(target, source)

    return {
        "one copy of the weights": ("limit", copy),
        "weight_loader": ("ours", ours()),
        "weight_loader, base on disk": ("ours", ours(base=setup.model, keep="disk")),
        "PEFT": ("peer", alternating(base, swap_with_peft)),
    }


def _loads(setup: Setup) -> Contenders:
    def ours() -> Callable[[], bool]:
        model = setup.ours(lora=setup.adapters["first"])
        return lambda: setup.holds(model, "first")

    def theirs() -> Callable[[], bool]:
        adapted = peft.PeftModel.from_pretrained(setup.theirs(), setup.adapters["first"])
        model = adapted.merge_and_unload()
        return lambda: setup.holds(model, "first")

    return {"weight_loader": ("ours", ours), "transformers and PEFT": ("peer", theirs)}


def _generators(setup: Setup, count: int) -> Contenders:
    prompt = torch.arange(3, 19, device=setup.device)[None]
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}

    def generating(model: Any) -> Step:
        def step() -> Callable[[], bool]:
            mask = torch.ones_like(prompt)
            tokens = model.generate(input_ids=prompt, attention_mask=mask, **settings)
            return lambda: tokens.shape[1] == prompt.shape[1] + count

        return step

    unmerged = peft.PeftModel.from_pretrained(setup.ours(), setup.adapters["first"])
    return {
        "fused": ("ours", generating(setup.ours(lora=setup.adapters["first"]))),
        "PEFT, unmerged": ("peer", generating(unmerged)),
        "base model": ("limit", generating(setup.ours())),
    }


def _compare(case: str, contenders: Contenders, setup: Setup, trials: int) -> Comparison:
    files = tuple(setup.model.glob("*.safetensors"))
    host.cache(files)
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    wrong = set()
    for _ in range(trials + 1):
        for name, (_, step) in contenders.items():
            gc.collect()
            cached, start = host.cached_share(files), time.perf_counter()
            check = step()
            if setup.device.startswith("cuda"):
                torch.cuda.synchronize(setup.device)
            samples[name].append(Sample(time.perf_counter() - start, cached, None, None, None))
            if not check():
                wrong.add(name)
            del check  # with the model that it holds, off the next contender's clock
    results = [
        Result(name, role, (), "wrong: the result failed its check")
        if name in wrong
        else Result(name, role, tuple(samples[name][1:]))
        for name, (role, _) in contenders.items()
    ]
    size = sum(file.stat().st_size for file in files)
    return Comparison(case, Conditions(files, size, device=setup.device), tuple(results))


if __name__ == "__main__":
    sys.exit(main())
