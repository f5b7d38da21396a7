"""Tiny models on two ranks."""

import re

import pytest

from tests.engines.vllm.offline import complete, running
from tests.engines.vllm.oracle import assert_answers_as, with_adapters, write_adapter
from tests.engines.vllm.tiny import PROMPT, TOKENS, write_model
from weight_loader.engines.vllm import activate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_each_rank_reads_fuses_and_reloads_its_own_part(tmp_path, split, capfd, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    model = write_model(tmp_path / "model", attention_bias=True)
    newer = write_model(tmp_path / "newer", seed=1, attention_bias=True)
    special = {"use_dora": True, "bias": "all", "modules_to_save": ["embed_tokens", "lm_head"]}
    adapter = write_adapter(model, tmp_path / "adapter", 0, **special)
    with running(tmp_path / "model", {"keep": "disk"}, **{split: 2}) as llm:
        reads = re.findall(r"this rank read ([\d.]+) kB", "".join(capfd.readouterr()))
        size = (tmp_path / "model/model.safetensors").stat().st_size
        assert len(reads) == 2 and sum(map(float, reads)) * 1e3 < 1.1 * size

        # In eager mode, the CPU build skips the warm-up that makes a later stage's input buffers.
        if split == "pipeline_parallel_size":
            llm.collective_rpc("execute_dummy_batch")
        activate(llm, adapter)
        assert_answers_as(with_adapters(model, adapter), PROMPT, complete(llm, PROMPT, TOKENS))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "newer")})
        llm.reset_prefix_cache()
        assert_answers_as(with_adapters(newer, adapter), PROMPT, complete(llm, PROMPT, TOKENS))
        activate(llm, None)
        assert_answers_as(newer, PROMPT, complete(llm, PROMPT, TOKENS))
