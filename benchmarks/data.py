"""The checkpoints that benchmarks read: generated once and kept, or named by the user."""

import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

Shapes = Mapping[str, tuple[int, ...]]

DEFAULT_ROOT = Path("build/bench-data")
DEFAULT_GB = 1.5
INDEX = "model.safetensors.index.json"
_LAYERS = 16
_SMALL_TENSORS = 30_720


@dataclass(frozen=True)
class Workload:
    """A safetensors checkpoint on a local disk."""

    source: Path
    files: tuple[Path, ...]
    nbytes: int  # of tensor data, without headers
    tensor_count: int
    dtype: str  # the one that most elements have, as safetensors spells it

    def __str__(self) -> str:
        return (
            f"{self.nbytes / 1e9:.3g} GB, {self.tensor_count:,} tensors, "
            f"{len(self.files)} file(s), {self.dtype}"
        )


def describe(source: Path) -> Workload:
    """Find the files of a file, folder or index, without help from the loader under test."""
    index = source / INDEX if source.is_dir() else source
    if index.suffix == ".json" and index.is_file():
        shards = json.loads(index.read_bytes())["weight_map"].values()
        files = [index.parent / shard for shard in sorted(set(shards))]
    else:
        files = sorted(source.glob("*.safetensors")) if source.is_dir() else [source]
    nbytes = count = 0
    elements: Counter[str] = Counter()
    for path in files:
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                entry = file.get_slice(name)
                elements[entry.get_dtype()] += math.prod(entry.get_shape())
                count += 1
        with path.open("rb") as raw:
            nbytes += path.stat().st_size - 8 - int.from_bytes(raw.read(8), "little")
    if not nbytes:
        raise FileNotFoundError(f"{source} holds no safetensors weights.")
    return Workload(source, tuple(files), nbytes, count, elements.most_common(1)[0][0])


def named(source: str) -> Workload:
    """A file, a folder, an index or a hub id. A download is never part of a benchmark's time."""
    if Path(source).exists():
        return describe(Path(source))
    try:
        from huggingface_hub import snapshot_download

        folder = snapshot_download(
            source, allow_patterns=["*.safetensors", INDEX], ignore_patterns=["*/*"]
        )
    except Exception as error:  # the hub's errors share no base class
        raise FileNotFoundError(
            f"{source} is not a path, and fetching it as a hub id failed: {error}"
        ) from error
    return describe(Path(folder))


def generate(folder: Path, shapes: Shapes, shards: int) -> Workload:
    """Seeded bf16 weights in shards of about one size, with an index. Reused if already there."""
    if not folder.exists():
        # Written aside and renamed, so that an interrupted run leaves nothing to be reused.
        draft = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        _write(draft, shapes, shards)
        os.replace(draft, folder)
    return describe(folder)


def _write(folder: Path, shapes: Shapes, shards: int) -> None:
    total = sum(map(math.prod, shapes.values()))
    groups: dict[str, list[str]] = {}
    done = 0
    for name, shape in shapes.items():
        shard = f"model-{done * shards // total + 1:05}-of-{shards:05}.safetensors"
        groups.setdefault(shard, []).append(name)
        done += math.prod(shape)
    generator = torch.Generator().manual_seed(0)
    for shard, names in groups.items():
        tensors = {
            name: torch.empty(shapes[name]).normal_(0, 0.02, generator=generator).bfloat16()
            for name in names
        }
        save_file(tensors, folder / shard, metadata={"format": "pt"})
    weight_map = {name: shard for shard, names in groups.items() for name in names}
    index = {"metadata": {"total_size": 2 * total}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))


def llm_shapes(gigabytes: float) -> Shapes:
    """A Llama's names and proportions in bf16. The vocabulary makes up the exact size."""
    elements = int(gigabytes * 1e9 / 2)
    hidden = math.isqrt(elements // (11 * _LAYERS + 32))
    hidden = max(8, hidden - hidden % (64 if hidden > 512 else 8))
    inner = hidden * 11 // 4
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden // 4, hidden),
        "self_attn.v_proj": (hidden // 4, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    body = {f"model.layers.{i}.{k}.weight": v for i in range(_LAYERS) for k, v in layer.items()}
    body["model.norm.weight"] = (hidden,)
    vocabulary = (max(1, (elements - sum(map(math.prod, body.values()))) // (2 * hidden)), hidden)
    return {"model.embed_tokens.weight": vocabulary, **body, "lm_head.weight": vocabulary}


def expert_shapes(count: int, shape: tuple[int, ...]) -> Shapes:
    """Many tensors of one shape, named as in a mixture of 256 experts."""
    parts = ("gate_proj", "up_proj", "down_proj")
    return {
        f"model.layers.{i // 768}.mlp.experts.{i // 3 % 256}.{parts[i % 3]}.weight": shape
        for i in range(count)
    }


def llm(root: Path = DEFAULT_ROOT, gigabytes: float = DEFAULT_GB) -> Workload:
    return generate(root / f"llm-{gigabytes:g}GB", llm_shapes(gigabytes), shards=4)


def small_tensors(root: Path = DEFAULT_ROOT, gigabytes: float = DEFAULT_GB) -> Workload:
    """Tensors of 32 KiB: 30,720 at the default size, and in proportion at any other."""
    count = max(4, round(_SMALL_TENSORS * gigabytes / DEFAULT_GB))
    return generate(root / f"small-{count}", expert_shapes(count, (128, 128)), shards=4)


def rehearsal(root: Path = DEFAULT_ROOT) -> Workload:
    """A checkpoint of 1 MB, loaded before the clock to trigger a loader's lazy imports."""
    return llm(root, 0.001)
