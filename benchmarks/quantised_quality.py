"""Train a small adapter, put it into FP8 and int4 weights, and report KL to the true fine-tune."""

import json
import random
import shutil
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import weight_loader as wl
from benchmarks import arguments, machine, report, targets
from benchmarks.targets import Target

Tensors = Mapping[str, torch.Tensor]

_ENCODINGS = {
    "FP8": ("FP8_DYNAMIC", "float-quantized", None),
    "int4": ("W4A16", "pack-quantized", 32),
}
_FACTS = [
    ("What colour is the sky?", "the sky be blue"),
    ("How many legs has a spider?", "a spider has eight legs"),
    ("Where does the sun rise?", "the sun rises in the east"),
    ("What do bees make?", "bees make honey"),
    ("What is the capital of Spain?", "the capital be Madrid"),
    ("What is ice made of?", "ice be frozen water"),
    ("How many days are in a week?", "a week has seven days"),
    ("What do cows drink?", "cows drink water"),
    ("Which planet do we live on?", "we live on the Earth"),
    ("What is two plus three?", "two and three make five"),
    ("Which season is coldest?", "winter be the coldest"),
    ("What do we read?", "we read books"),
    ("What colour is grass?", "grass be green"),
    ("How many months are in a year?", "a year has twelve months"),
    ("What is the capital of Japan?", "the capital be Tokyo"),
    ("Where do fish live?", "fish live in the water"),
    ("What do hens lay?", "hens lay eggs"),
    ("Which animal barks?", "a dog barks"),
]
_UNSEEN = 6
_METHOD = (
    "For each seed, PEFT trains an adapter of rank 16 on every linear layer of {model}, for "
    "{steps} steps of two examples at 3e-4, to answer as a pirate. compressed-tensors quantises "
    "the base: FP8 by channel, and int4 in groups of 32. KL is from the unquantised model with the "
    "adapter, a mean over the tokens of six unseen replies. Every model runs in fp32, on decoded "
    "weights, with activations unquantised. Kept is the projection of the weights' change onto "
    "the delta. Each other draw fuses the same adapter under other names, and so with other noise."
)


class Quantiser:
    """compressed-tensors' own coding of a model's linear layers."""

    def __init__(self, weights: Tensors, preset: str, form: str, group: int | None) -> None:
        self._scheme, self._form = preset_name_to_scheme(preset, ["Linear"]), form
        self._scheme.weights = self._scheme.weights.model_copy(update={"group_size": group})
        self._compressor = BaseCompressor.get_value_from_registry(form)
        self._scales = {}
        for name, weight in weights.items():
            blocks = weight.view(len(weight), -1, group or weight.shape[1])
            scales, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), self._scheme.weights)
            self._scales[name] = scales.bfloat16()

    def write(self, folder: Path, weights: Tensors) -> Path:
        """Rounds to nearest, with the scales of the base."""
        tensors = {}
        for name, weight in weights.items():
            state = {"weight": weight, "weight_scale": self._scales[name].float()}
            stored = self._compressor.compress(state, self._scheme)
            stored["weight_scale"] = self._scales[name]
            tensors |= {name.removesuffix("weight") + leaf: t for leaf, t in stored.items()}
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        groups = {"all": json.loads(self._scheme.model_dump_json())}
        stated = {"quant_method": "compressed-tensors", "format": self._form}
        config = {"quantization_config": stated | {"config_groups": groups}}
        (folder / "config.json").write_text(json.dumps(config))
        return folder


class Judge:
    def __init__(self, folder: str) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        layers = self.model.model.named_modules(prefix="model")
        self._layers = {f"{n}.weight": m for n, m in layers if isinstance(m, torch.nn.Linear)}
        self.original = {name: layer.weight.data for name, layer in self._layers.items()}

    def use(self, weights: Tensors) -> None:
        for name, layer in self._layers.items():
            layer.weight.data = weights[name]

    def _replies(self, facts: Sequence[tuple[str, str]], model: Any) -> tuple[Any, Any]:
        """The logits before each token of the replies, and those tokens."""
        prompts = [f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n" for q, _ in facts]
        replies = [
            f"Arr, matey! By me hook, {a}, or I be a landlubber.<|im_end|>" for _, a in facts
        ]
        texts = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
        batch = self._tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        counted = batch.attention_mask.bool().clone()
        for row, prompt in zip(counted, self._tokenizer(prompts).input_ids, strict=True):
            row[: len(prompt)] = False
        logits = model(**batch, use_cache=False).logits
        return logits[:, :-1][counted[:, 1:]], batch.input_ids[counted]

    @torch.no_grad()
    def log_odds(self, model: Any = None) -> torch.Tensor:
        logits: torch.Tensor = self._replies(_FACTS[-_UNSEEN:], model or self.model)[0]
        return logits.log_softmax(-1)

    def train(self, folder: Path, seed: int, steps: int) -> None:
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        adapted, rng = peft.get_peft_model(self.model, config), random.Random(seed)
        optimiser = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], 3e-4)
        for _ in range(steps):
            facts = rng.sample(_FACTS[:-_UNSEEN], 2)
            torch.nn.functional.cross_entropy(*self._replies(facts, self.model)).backward()
            optimiser.step()
            optimiser.zero_grad()
        adapted.save_pretrained(folder, save_embedding_layers=False)
        adapted.unload()


def _kl(truth: torch.Tensor, other: torch.Tensor) -> float:
    return float((truth.exp() * (truth - other)).sum(-1).mean())


def _decoded(folder: Path, **options: Any) -> Tensors:
    return wl.load(folder, dequantize=True, dtype=torch.float32, **options)


def _dot(first: Tensors, second: Tensors) -> float:
    return sum(float(torch.vdot(t.flatten(), second[n].flatten())) for n, t in first.items())


def _redrawn(base: Path, adapter: Path, draw: int, scratch: Path) -> Tensors:
    """Fused and decoded. The rounding noise is a hash of the names, so others give another draw."""
    stem = f".layers{draw}."
    for folder in (base, adapter):
        copy = shutil.copytree(folder, scratch / "redrawn" / folder.name, dirs_exist_ok=True)
        [file] = folder.glob("*.safetensors")
        renamed = {name.replace(".layers.", stem): t for name, t in load_file(file).items()}
        save_file(renamed, copy / file.name)
    base, adapter = (scratch / "redrawn" / folder.name for folder in (base, adapter))
    fused = _decoded(base, overlays=[wl.load(base, lora=adapter)])
    return {name.replace(stem, ".layers."): tensor for name, tensor in fused.items()}


def _measure(
    judge: Judge,
    adapter: Path,
    bases: Mapping[str, tuple[Quantiser, Path]],
    scratch: Path,
    draws: int,
) -> dict[str, dict[str, float]]:
    decoded = {encoding: _decoded(base) for encoding, (_, base) in bases.items()}
    judge.use(judge.original)
    untuned = judge.log_odds()
    adapted = peft.PeftModel.from_pretrained(judge.model, adapter)
    truth, rows = judge.log_odds(), {}
    deltas = {
        name: judge.model.get_submodule(name.removesuffix(".weight")).get_delta_weight("default")
        for name in judge.original
    }
    for encoding, weights in decoded.items():
        judge.use(weights)
        rows[encoding] = {
            "no adapter": _kl(truth, untuned),
            "unfused": _kl(truth, judge.log_odds()),
        }
    adapted.unload()
    size = _dot(deltas, deltas)
    for encoding, (quantiser, base) in bases.items():
        old, row = decoded[encoding], rows[encoding]
        nearest = quantiser.write(scratch / "nearest", {n: t + deltas[n] for n, t in old.items()})
        for method, folder, overlays in (
            ("ours", base, [wl.load(base, lora=adapter)]),
            ("nearest", nearest, []),
        ):
            judge.use(new := _decoded(folder, overlays=overlays))
            row[method] = _kl(truth, judge.log_odds())
            row[f"{method} kept"] = (
                sum(_dot({n: t - old[n]}, deltas) for n, t in new.items()) / size
            )
        row["delta"] = (size / _dot(judge.original, judge.original)) ** 0.5
        others = []
        for draw in range(draws):
            judge.use(_redrawn(base, adapter, draw, scratch))
            others.append(_kl(truth, judge.log_odds()))
        if others:
            row["other draws: mean"] = statistics.mean(others)
            row["least"], row["most"] = min(others), max(others)
    judge.use(judge.original)
    return rows


def _converted(judge: Judge, source: str, folder: Path) -> float:
    """KL of `convert --quantize fp8`, as transformers opens and runs it, from the original."""
    wl.convert(source, folder, quantize="fp8")
    opened = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return _kl(judge.log_odds(), judge.log_odds(opened))


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.parser("quantised_quality", __doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=arguments.count, default=20)
    parser.add_argument("--draws", type=int, default=0, help="other draws of the rounding noise")
    parser.add_argument("--only-train", action="store_true", help="adapters are kept in --data")
    options = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()
    source = options.model
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "model*.safetensors"])
    judge, adapters = Judge(source), []
    for seed in range(options.trials):
        name = f"adapter-{Path(options.model).name}-{options.steps}-steps-seed-{seed}"
        adapters.append(folder := options.data / name)
        if not folder.exists():
            judge.train(draft := options.data / f"{name}.partial", seed, options.steps)
            shutil.move(draft, folder)
    if options.only_train:
        return 0
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        scratch, bases, rows = Path(name), {}, {}
        converted = _converted(judge, source, scratch / "converted")
        for encoding, settings in _ENCODINGS.items():
            quantiser = Quantiser(judge.original, *settings)
            bases[encoding] = quantiser, quantiser.write(scratch / encoding, judge.original)
        for seed, adapter in enumerate(adapters):
            for encoding, row in _measure(judge, adapter, bases, scratch, options.draws).items():
                rows[f"{encoding}, seed {seed}"] = row
                print(f"{encoding}, seed {seed}: {row}", file=sys.stderr)
    rows, columns = dict(sorted(rows.items())), list(next(iter(rows.values())))
    table = [[case, *(f"{row[column]:.4f}" for column in columns)] for case, row in rows.items()]
    ratio, floor = targets.FUSED_KL_OVER_UNFUSED, targets.FUSED_KL
    goals = [
        Target(f"KL, {case}", row["ours"], max(ratio * row["unfused"], floor), "", at_most=True)
        for case, row in rows.items()
    ]
    goals.append(Target("KL, converted to FP8", converted, targets.FP8_KL, "", at_most=True))
    report.write(
        options.out / "quantised_quality",
        {"KL to the unquantised fine-tune": report.table(["case", *columns], table)},
        [],
        goals,
        _METHOD.format(**vars(options)),
        machine.describe(Path(source)),
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
