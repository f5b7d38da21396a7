"""`--load-format weight_loader`: SGLang finds the files and places the weights; we read them."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.environ import envs
from sglang.srt.model_loader.loader import DefaultModelLoader, get_model_loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_exec, get_parallel, get_serving
from torch import nn
from transformers import PretrainedConfig

from ...checkpoint import Checkpoint, catalog_of, defer_with, stored_of
from ...checkpoint import open as open_checkpoint
from ...deferred import Deferred, watching
from ...errors import WeightLoaderError
from ...plan.options import LoadOptions, load_options
from ..serving import loading
from ..serving.folders import adapters_folder, checkpoints_folder
from ..serving.pages import advise_huge_pages
from ..serving.parameters import Parameter, note_writes, parameters_of
from ..serving.placement import Packing, Placement
from ..serving.rank import Rank
from ..serving.settings import NAME, parse_settings
from .coverage import check_coverage
from .hooks import around
from .limits import why_not_in_place

CONFIG = "_weight_loader_config"  # of the model: its config.json, as the file had it

_logger = logging.getLogger(f"sglang.{NAME}")


class SglangLoader(DefaultModelLoader):  # type: ignore[misc]
    _has_loaded = False  # in this process

    def __init__(self, load_config: Any) -> None:
        self._settings = parse_settings(load_config.model_loader_extra_config or {})
        super().__init__(
            replace(load_config, load_format=LoadFormat.AUTO, model_loader_extra_config={})
        )
        self._replaced: str | None = None  # the path whose weights `source` stands for

    def load_model(self, *, model_config: Any, device_config: Any) -> nn.Module:
        self._check_start(model_config)
        return super().load_model(model_config=model_config, device_config=device_config)  # type: ignore[no-any-return]

    def _check_start(self, model_config: Any) -> None:
        usual = type(get_model_loader(self.load_config, model_config))
        if usual is not DefaultModelLoader and not (
            usual.__name__ == "ModelOptModelLoader" and model_config._is_already_quantized()
        ):
            raise WeightLoaderError(
                f"SGLang quantises this model with its {usual.__name__}. Use --load-format auto."
            )
        has_no_routes = get_serving().tokenizer_worker_num > 1 or envs.SGLANG_RUST_SERVER.get()
        if has_no_routes and (adapters_folder() or checkpoints_folder()):
            raise WeightLoaderError(
                f"The routes of {NAME} need SGLang's Python server, with --tokenizer-worker-num 1."
            )
        if get_exec().moe.elastic_ep_backend and (self._settings.lora or self._settings.source):
            raise WeightLoaderError(
                "With --elastic-ep-backend, SGLang reads experts again from --model-path, so the "
                "extra config can have no lora and no source. Serve a folder that holds the result."
            )

    def load_weights(self, *, model: nn.Module, model_config: Any, device_config: Any) -> nn.Module:
        SglangLoader._has_loaded = True
        settings, device = self._settings, torch.device(device_config.device)
        if model_config.is_draft_model:
            settings = replace(settings, lora=[], source=None)
        self._replaced = model_config.model_path if settings.source else None
        rank = loading.attach_rank(model, model_config.model_path, settings)
        refusal, parameters = why_not_in_place(model, model_config), parameters_of(model)
        advise_huge_pages(model)

        def fusion(checkpoint: Checkpoint) -> LoadOptions:
            if refusal is None and settings.expects_swaps:
                return {}
            return loading.fusion(rank, checkpoint, settings.lora, model_config.dtype)

        with set_default_torch_dtype(model_config.dtype):
            weights = self._fill(model, model_config, device, rank, parameters, fusion)
            with watching(weights):  # a swap must know what SGLang goes on to make from them
                self.postprocess_weights(model, device)
        # Both are read now, since the files may be gone by the first update.
        stored_of(rank.start)
        setattr(model, CONFIG, _config_of(model_config))
        rank.on_disk = rank.start
        if refusal is None:
            rank.elsewhere = self._placed_by_any_rank(weights)
            # No head can be untied: SGLang computes logits inside its captured graphs.
            placement = Placement("SGLang", parameters, weights.target, Packing(), heads={})
            loading.allow_swaps(rank, settings.lora, placement)
        else:
            rank.refusal = refusal
        return model.eval()

    def _fill(
        self,
        model: nn.Module,
        model_config: Any,
        device: torch.device,
        rank: Rank,
        parameters: list[Parameter],
        fusion: Callable[[Checkpoint], LoadOptions],
    ) -> Deferred:
        """Runs the model's own loading code on placeholders."""
        ranks, opened, logged = self._ranks(), [], []
        group = ranks and (ranks.device_group if device.type == "cuda" else ranks.cpu_group)
        with ExitStack() as blocks:
            # One rank's failure to open the files must reach those that would wait for its share.
            with load_options(None, {"group": group}):
                found = list(map(self._open, self.resolve_model_weights(model_config, model)))
                rank.checkpoint = found[0][1]
                fused = fusion(rank.start)
            for source, checkpoint in found:
                options: LoadOptions = {**self._settings.reading, "group": group}
                options |= fused if checkpoint is rank.start else {}
                parsed = blocks.enter_context(load_options(None, options))
                origin = self._origin(source)
                logged.append((origin, checkpoint, parsed, time.perf_counter()))
                opened.append((source, blocks.enter_context(defer_with(checkpoint, parsed))))
            with _on_one_thread():
                self.load_weights_only(model, self._named(opened), device)
            for _, weights in opened:
                note_writes(parameters, weights.target)
            check_coverage(parameters, catalog_of(rank.start).name, model_config.is_draft_model)
        for line in logged:
            loading.log_load(_logger, device, *line)
        return opened[0][1]

    def _named(self, opened: list[tuple[Any, Deferred]]) -> Iterator[tuple[str, torch.Tensor]]:
        for source, weights in opened:
            if (layer := self.load_config.draft_model_idx) is not None:
                yield from self._filter_mtp_weights(weights.items(), source.prefix, layer)
            else:
                yield from ((source.prefix + name, weights[name]) for name in weights)

    def _origin(self, source: Any) -> str:
        is_replaced = source.model_or_path == self._replaced and not source.prefix
        return str(self._settings.source if is_replaced else source.model_or_path)

    def _prepare_weights(self, path: str, *args: Any, **kwargs: Any) -> Any:
        if path == self._replaced:
            return path, [], False
        return super()._prepare_weights(path, *args, **kwargs)

    def _open(self, resolved: Any) -> tuple[Any, Checkpoint]:
        source = resolved.source
        if not resolved.weight_files:
            return source, open_checkpoint(self._origin(source))
        # SGLang may pass over files that the index lists, and add some that it does not.
        return source, loading.open_files(resolved.weight_files, index=None)

    def _ranks(self) -> Any:
        """SGLang's group of those that load together with this one. None if it loads alone."""
        group = self.load_config.load_group
        if group is not None and not hasattr(group, "world_size"):
            group = get_parallel().tp_group
        if group is None or group.world_size == 1 or get_exec().moe.elastic_ep_backend:
            return None  # an elastic rank may join alone
        return group

    def _placed_by_any_rank(self, weights: Deferred) -> set[str]:
        """A rank has no part of others' experts, nor of a tensor where its share is padding."""
        if (ranks := self._ranks()) is None:
            return set()
        placed: list[Any] = [None] * ranks.world_size
        own = {write.name for write in weights.target.writes if write.name}
        torch.distributed.all_gather_object(placed, own, ranks.cpu_group)
        return own.union(*placed)

    def _get_weights_iterator(self, *args: Any, **kwargs: Any) -> Any:
        """SGLang still reads for itself what it reloads into a draft, or into an expert's slot."""
        if not self._has_loaded:
            raise WeightLoaderError(f"The model must be loaded with --load-format {NAME}")
        return super()._get_weights_iterator(*args, **kwargs)


def _config_of(model_config: Any) -> dict[str, Any] | None:
    with suppress(OSError):
        path, revision = model_config.model_path, model_config.revision
        return dict(PretrainedConfig.get_config_dict(path, revision=revision)[0])
    return None


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Some models hand their copies to a pool of threads, where they could not be put off."""

    def submit(real: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not sys._getframe(2).f_globals.get("__name__", "").startswith("sglang."):
            return real(pool, function, *args, **kwargs)
        done: Future[Any] = Future()
        done.set_result(function(*args, **kwargs))
        return done

    real = ThreadPoolExecutor.submit
    around(ThreadPoolExecutor, "submit", submit)
    try:
        yield
    finally:
        ThreadPoolExecutor.submit = real  # type: ignore[method-assign]
