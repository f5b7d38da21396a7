"""`--load-format weight_loader`: vLLM finds the files and places the weights; we read them."""

import copy
import logging
import os
import time
import weakref
from collections.abc import Generator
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

from ...checkpoint import Checkpoint, catalog_of, defer_with, stream_with
from ...checkpoint import open as open_checkpoint
from ...deferred import Deferred, watching
from ...errors import CheckpointError
from ...plan.options import LoadOptions, load_options
from ...sources import LocalFile
from ...target.ties import may_be_tied
from ..serving import loading
from ..serving.folders import named_as_in_folder
from ..serving.pages import advise_huge_pages
from ..serving.parameters import Parameter, note_writes, parameters_of
from ..serving.placement import Placement
from ..serving.rank import Rank, rank_of
from ..serving.reloading import fusing
from ..serving.settings import NAME, parse_settings
from ..serving.swaps import Swaps
from . import selection
from .coverage import check_coverage, optional_parameters
from .prepacked import Prepacked
from .reload import reloader, tied_heads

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
        self._parameters: list[Parameter] | None = None  # of a new model, until it is loaded
        self._weights: Deferred | None = None
        self._watching = ExitStack()
        self._is_draft = self._is_in_load_model = False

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
        loading.attach_rank(model, target.model, settings)
        self._is_in_place = not self._is_draft and model_config.quantization is None
        if self._is_in_place:
            ranks = vllm_config.parallel_config.world_size
            self._prepacked = Prepacked(model, settings.expects_swaps, ranks)
        self._parameters = parameters_of(model)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        # Our block goes around the model's own call, so vLLM's timing and checks come after it.
        own = vars(model).get("load_weights")

        def restore() -> None:
            vars(model).pop("load_weights", None)
            vars(model).update({"load_weights": own} if own else {})

        def fill(_: object) -> Any:
            restore()
            return self._fill(model, model_config)

        vars(model)["load_weights"] = fill
        try:
            super().load_weights(model, model_config)
        finally:
            restore()
        # A swap must know what vLLM goes on to make from the weights.
        if self._is_in_load_model and self._is_in_place and self._weights is not None:
            self._watching.enter_context(watching(self._weights))

    def _fill(self, model: Any, model_config: Any) -> Any:
        """Runs the model's own loading code on placeholders."""
        advise_huge_pages(model)
        sources, opened, logged = self._sources(model_config, model), [], []
        with ExitStack() as blocks:
            for source in sources:
                checkpoint, options = self._prepare(source, source is sources[0], self._group())
                parsed = blocks.enter_context(load_options(None, options))
                logged.append((self._origin, checkpoint, parsed, time.perf_counter()))
                opened.append((source.prefix, blocks.enter_context(defer_with(checkpoint, parsed))))
            loaded = model.load_weights(
                (prefix + name, weights[name]) for prefix, weights in opened for name in weights
            )
            if self._parameters is not None:
                self._weights = opened[0][1]
                for _, weights in opened:
                    note_writes(self._parameters, weights.target)
                check_coverage(self._parameters, loaded or (), self._read_from, self._is_draft)
        for line in logged:
            loading.log_load(_logger, self._device(), *line)
        return loaded

    def track_weights_loading(self, model: nn.Module, loaded: Any, *args: Any, **more: Any) -> None:
        """vLLM leaves this check off for a quantised model, whose checkpoint may omit some."""
        if loaded is not None:
            loaded = {*loaded, *optional_parameters(model)}
        super().track_weights_loading(model, loaded, *args, **more)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        self._is_in_load_model = True
        with self._watching:
            model: nn.Module = super().load_model(vllm_config, model_config, prefix)
        rank, parameters, weights = rank_of(model), self._parameters, self._weights
        self._is_in_load_model, self._parameters, self._weights = False, None, None
        assert rank is not None and parameters is not None and weights is not None
        if self._is_in_place:
            heads = tied_heads(model)
            placement = Placement("vLLM", parameters, weights.target, self._prepacked, heads)
            loading.allow_swaps(rank, [], placement)
        is_quantised = not self._is_draft and not self._is_in_place
        rank.on_disk, rank.can_reload = rank.start, is_quantised or rank.placement is not None
        if self._settings.lora and rank.placement is not None:
            swaps = Swaps(reloader(model, vllm_config, rank))
            swaps.stage(named_as_in_folder(self._settings.lora))
            swaps.commit()
            swaps.settle()
        return model

    def get_all_weights(self, model_config: Any, model: nn.Module) -> NamedTensors:
        """Real tensors, for a reload, which holds a layer's until it has them all."""
        for number, source in enumerate(self._sources(model_config, model)):
            with closing(self._stream(source, number == 0)) as weights:
                while True:
                    with _disable_current_modes():  # vLLM's counters have no business in our reads
                        item = next(weights, None)
                    if item is None:
                        break
                    yield item

    def _sources(self, model_config: Any, model: nn.Module) -> list[Any]:
        """The model's own checkpoint, and then any others that it names."""
        if self.load_config.safetensors_load_strategy == "torchao":
            raise CheckpointError(f"{NAME} cannot read torchao's tensors. Use --load-format auto.")
        self._model, self._model_config = weakref.ref(model), model_config
        settings = self._settings
        self._rank = rank_of(model) or Rank(model_config.model, settings.keep, settings.reading)
        return list(super().get_all_weights(model_config, model))

    def _get_weights_iterator(self, source: Any) -> list[Any]:
        """vLLM's `get_all_weights` passes on what this gives, and so it lists the sources."""
        return [source]

    def _prepare(self, source: Any, is_primary: bool, group: Any) -> tuple[Checkpoint, LoadOptions]:
        options: LoadOptions = {**self._settings.reading, "group": group}
        # One rank's failure to open the files must reach those that would wait for its share.
        with load_options(None, {"group": group}):
            checkpoint, unused = self._open(source, is_primary)
            started = time.perf_counter()
            self.counter_before_loading_weights = self.counter_before_loading_weights or started
            if unread := unused | self._of_other_ranks(checkpoint, source, is_primary):
                options["names"] = lambda info: info.name not in unread
            if is_primary:
                self._rank.checkpoint, self._read_from = checkpoint, catalog_of(checkpoint).name
                options |= self._fusion(checkpoint)
        return checkpoint, options

    def _stream(self, source: Any, is_primary: bool) -> NamedTensors:
        # Ranks can share a stream only if they want the same tensors.
        group = self._group() if self.local_expert_ids is None else None
        checkpoint, options = self._prepare(source, is_primary, group)
        options["device"] = device = self._device()
        # vLLM copies each tensor into its parameter, so a read from the cache is a second copy.
        may_map = device.type == "cpu" and group is None and options.get("io", "auto") == "auto"
        files = [found.file for found in catalog_of(checkpoint).files]
        if may_map and all(isinstance(file, LocalFile) and file.is_cached() for file in files):
            options["io"] = "mmap"
        started = time.perf_counter()
        with load_options(None, options) as parsed:
            stream = stream_with(checkpoint, parsed)
        with closing(stream):
            for name, tensor in stream:
                yield source.prefix + name, tensor
        loading.log_load(_logger, self._device(), self._origin, checkpoint, parsed, started)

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
        is_indexed = is_safetensors and patterns is None
        checkpoint = loading.open_files(files, os.path.join(folder, index) if is_indexed else None)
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
        model = self._model()
        assert model is not None
        staged = selection.of_other_stages(model, [*checkpoint, "lm_head.weight"])
        config = get_current_vllm_config_or_none()
        splits_experts = config is not None and config.parallel_config.enable_expert_parallel
        experts = selection.of_single_experts(checkpoint) if splits_experts else set()
        self._rank.elsewhere = unread | staged | experts
        # A last stage may fill its head from the embedding, under either name.
        if may_be_tied(self._model_config.hf_text_config):
            staged = set(filter(selection.is_numbered, staged))
        return unread | staged

    def _fusion(self, checkpoint: Checkpoint) -> LoadOptions:
        rank, dtype = self._rank, self._model_config.dtype
        if self._parameters is None:  # a reload
            return fusing(checkpoint, rank.fused_on_load, dtype)
        if self._is_draft or (self._is_in_place and self._settings.expects_swaps):
            return {}
        return loading.fusion(rank, checkpoint, self._settings.lora, dtype, self._is_in_place)

    def _device(self) -> torch.device:
        asked = torch.device(self.load_config.device or "cuda")
        if current_platform.is_cuda_alike() and asked.type == "cuda":
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def _group(self) -> Any:
        if not model_parallel_is_initialized() or (group := get_tp_group()).world_size == 1:
            return None
        return group.device_group if self._device().type == "cuda" else group.cpu_group
