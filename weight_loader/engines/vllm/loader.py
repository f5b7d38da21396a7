"""`--load-format weight_loader`: vLLM finds the files and places the weights; we read them."""

import copy
import logging
import os
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed import get_tp_group, model_parallel_is_initialized
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.platforms import current_platform

from ...checkpoint import Checkpoint, catalog_of, stored_of, stream_with
from ...checkpoint import open as open_checkpoint
from ...errors import CheckpointError, format_bytes
from ...lora import open_mix
from ...lora.mixing import deltas_for
from ...plan.options import LoadOptions, load_options
from ...sources import LocalFile, shown
from ...target.ties import may_be_tied
from ..serving.folders import named_as_in_folder
from . import selection
from .coverage import check_coverage
from .pages import advise_huge_pages
from .placement import Placement
from .prepacked import Prepacked
from .rank import ATTRIBUTE, Rank, rank_of
from .settings import NAME, Mix, parse_settings
from .trace import Trace

NamedTensors = Generator[tuple[str, torch.Tensor], None, None]

_logger = logging.getLogger(f"vllm.{NAME}")


class WeightLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM makes a new one for each model and for each reload."""

    counter_before_loading_weights: float

    def __init__(self, load_config: Any) -> None:
        self._settings = parse_settings(load_config.model_loader_extra_config)
        plain = copy.copy(load_config)
        plain.load_format = "auto"
        plain.model_loader_extra_config = {"enable_weights_track": True}
        super().__init__(plain)
        self._trace: Trace | None = None
        self._watching = ExitStack()
        self._is_draft = False

    def download_model(self, model_config: Any) -> None:
        if self._settings.source is None:
            super().download_model(model_config)

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        model: nn.Module = super().create_model(vllm_config, model_config, prefix)
        settings, speculation = self._settings, vllm_config.speculative_config
        target = (speculation and speculation.target_model_config) or model_config
        self._is_draft = (
            target is not model_config and model_config is speculation.draft_model_config
        )
        # Kept on the host unless asked: vLLM gives what the GPU has left to its cache.
        keep = "host" if settings.lora and settings.keep == "auto" else settings.keep
        setattr(model, ATTRIBUTE, rank := Rank(target.model, keep, settings.reading))
        self._is_swappable = not self._is_draft and model_config.quantization is None
        if model_config.quantization is not None:
            rank.refusal = (
                f"The model is quantised ({model_config.quantization}), so its weights cannot be "
                "updated in place. Serve the unquantised model, or use vLLM's own --enable-lora."
            )
        if self._is_swappable:
            self._prepacked = Prepacked(model, hold=settings.expects_swaps)
        self._trace = Trace(model)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        if self._trace is None:
            return super().load_weights(model, model_config)  # type: ignore[no-any-return]
        advise_huge_pages(model)
        self._watching.enter_context(self._trace)
        super().load_weights(model, model_config)
        # Otherwise the trace goes on, to see what vLLM then makes from the weights.
        if not self._is_swappable:
            self._watching.close()
        return None

    def track_weights_loading(self, model: nn.Module, loaded: Any, *args: Any, **more: Any) -> None:
        if self._trace is not None:
            check_coverage(self._trace, loaded or (), self._read_from, self._is_draft)
        super().track_weights_loading(model, loaded, *args, **more)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        with self._watching:
            model: nn.Module = super().load_model(vllm_config, model_config, prefix)
        rank, trace, self._trace = rank_of(model), self._trace, None
        assert rank is not None and trace is not None
        if rank.fused_on_load and self._is_swappable:
            rank.refusal = (
                "The extra config's lora was fused as the model loaded, and the base was not kept. "
                'To swap, add "keep" to the extra config.'
            )
        elif self._is_swappable:
            rank.placement = Placement(model, trace, self._prepacked)
            if self._settings.lora:
                rank.stage(named_as_in_folder(self._settings.lora))
                rank.commit()
                rank.settle()
        return model

    def get_all_weights(self, model_config: Any, model: nn.Module) -> NamedTensors:
        self._model, self._model_config = model, model_config
        settings = self._settings
        self._rank = rank_of(model) or Rank(model_config.model, settings.keep, settings.reading)
        self._is_first_source = True
        with closing(super().get_all_weights(model_config, model)) as weights:
            # Neither the trace nor vLLM's own counters have any business in our pipeline.
            while True:
                with _disable_current_modes():
                    item = next(weights, None)
                if item is None:
                    return
                yield item

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        is_primary, self._is_first_source = self._is_first_source, False
        if self.load_config.safetensors_load_strategy == "torchao":
            raise CheckpointError(f"{NAME} cannot read torchao's tensors. Use --load-format auto.")
        device = self._device()
        options: LoadOptions = {**self._settings.reading, "device": device}
        options["group"] = self._group(device)
        # One rank's failure to open the files must reach those that would wait for its share.
        with load_options(None, {"group": options["group"]}):
            checkpoint, unused = self._open(source, is_primary)
            started = time.perf_counter()
            self.counter_before_loading_weights = self.counter_before_loading_weights or started
            unread = unused | self._of_other_ranks(checkpoint, source, is_primary)
            options["names"] = lambda info: info.name not in unread
            if is_primary:
                self._rank.checkpoint, self._read_from = checkpoint, catalog_of(checkpoint).name
                options |= self._fusion(checkpoint)
        # vLLM copies each tensor into its parameter, so a read from the cache is a second copy.
        is_alone_on_cpu = device.type == "cpu" and options["group"] is None
        may_map = is_alone_on_cpu and options.get("io", "auto") == "auto"
        files = [found.file for found in catalog_of(checkpoint).files]
        if may_map and all(isinstance(file, LocalFile) and file.is_cached() for file in files):
            options["io"] = "mmap"
        size = 0
        with load_options(None, options) as parsed:
            stream = stream_with(checkpoint, parsed)
        with closing(stream):
            for name, tensor in stream:
                size += tensor.nbytes
                if self._trace is not None and is_primary:
                    self._trace.expect(name, tensor)
                yield source.prefix + name, tensor
        seconds, read = time.perf_counter() - started, sum(parsed.tally.paths().values())
        _logger.info(
            "%s loaded %s from %s onto %s in %.2f s (%.2f GB/s); this rank read %s (%s)",
            *(NAME, format_bytes(size), shown(self._origin), device, seconds, size / seconds / 1e9),
            *(format_bytes(read), parsed.tally),
        )

    def _open(self, source: Any, is_primary: bool) -> tuple[Checkpoint, set[str]]:
        """The checkpoint, and its tensors in the files that vLLM would leave unopened."""
        self._origin = source.model_or_path
        if self._settings.source and is_primary and self._origin == self._rank.model_path:
            self._origin = self._settings.source
            return open_checkpoint(self._origin), set()
        patterns = source.allow_patterns_overrides
        folder, files, is_safetensors, index = self._prepare_weights(
            self._origin, source.subfolder, source.revision, source.fall_back_to_pt, patterns
        )[:4]
        files, path = sorted(files), os.path.join(folder, index)
        if is_safetensors and patterns is None and len(files) > 1 and os.path.exists(path):
            checkpoint = open_checkpoint(path)
        else:
            checkpoint = open_checkpoint(files[0], overlays=files[1:])
        if not is_safetensors or self._encoder_only_lm_prefixes is None:
            return checkpoint, set()
        kept = weight_utils.filter_mm_encoder_only_safetensors_files(
            *(files, folder, index, self._encoder_only_lm_prefixes),
            weights_mapper=self._encoder_only_weights_mapper,
        )
        needed = set(map(os.path.basename, kept))
        unused = {n for n, info in checkpoint.items() if os.path.basename(info.file) not in needed}
        return checkpoint, unused

    def _of_other_ranks(self, checkpoint: Checkpoint, source: Any, is_primary: bool) -> set[str]:
        unread = {name for name in checkpoint if should_skip_weight(name, self.local_expert_ids)}
        if source.is_unused_weight is not None:
            unread.update(filter(source.is_unused_weight, checkpoint))
        if not is_primary:
            return unread
        staged = selection.of_other_stages(self._model, [*checkpoint, "lm_head.weight"])
        config = get_current_vllm_config_or_none()
        splits_experts = config is not None and config.parallel_config.enable_expert_parallel
        experts = selection.of_single_experts(checkpoint) if splits_experts else set()
        self._rank.elsewhere = unread | staged | experts
        # A last stage may fill its head from the embedding, under either name.
        if may_be_tied(self._model_config.hf_text_config):
            staged = set(filter(selection.is_numbered, staged))
        return unread | staged

    def _fusion(self, checkpoint: Checkpoint) -> LoadOptions:
        """Where no swap will follow, `lora` is fused on the way in and no base is kept."""
        is_start = self._trace is not None
        mix: Mix = self._settings.lora if is_start else self._rank.fused_on_load
        can_swap = is_start and self._is_swappable
        if not mix or self._is_draft or (can_swap and self._settings.expects_swaps):
            return {}
        adapters = open_mix({source: strength for _, source, strength in mix})
        base = stored_of(checkpoint).base
        deltas = deltas_for(adapters, base)
        if can_swap and base.ties.broken_by(deltas):
            return {}  # vLLM would pass over the head, but a swap can untie it
        base.ties.check_kept(deltas)
        self._rank.fused_on_load, dtype = mix, self._model_config.dtype
        # Rounded once, to the model's own dtype.
        return {
            "lora": dict(adapters),
            "dtype": lambda info: dtype if info.name in deltas else None,
        }

    def _device(self) -> torch.device:
        asked = torch.device(self.load_config.device or "cuda")
        if current_platform.is_cuda_alike() and asked.type == "cuda":
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def _group(self, device: torch.device) -> Any:
        # Ranks can share reads only if they want the same tensors.
        if self.local_expert_ids is not None or not model_parallel_is_initialized():
            return None
        if (group := get_tp_group()).world_size == 1:
            return None
        return group.device_group if device.type == "cuda" else group.cpu_group
