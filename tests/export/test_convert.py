import json

import pytest
import torch
from safetensors.torch import load_file

import weight_loader as wl
from tests.export.outputs import command, metadata_of, read_folder
from tests.lora.handmade import factors, write_peft
from tests.lora.models import adapt
from tests.support import SMOL, assert_same, layers, randn, run_python, write_file, write_shards


@pytest.fixture
def model(tmp_path):
    folder = write_shards(tmp_path / "model", layers(dtype=torch.float32))
    config = {"model_type": "x", "dtype": "float32", "text_config": {"torch_dtype": "float32"}}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "merges.txt", "optimizer.pt", "trainer_state.json"):
        (folder / name).write_text(name)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_a_cast_reaches_the_config_and_the_tokenizer_comes_along(model, tmp_path, device):
    wl.convert(model, out := tmp_path / "out", dtype="f16", device=device)
    assert_same(read_folder(out), {n: t.half() for n, t in layers(dtype=torch.float32).items()})
    names = sorted(path.name for path in out.iterdir())
    assert names == ["config.json", "merges.txt", "model.safetensors", "tokenizer.json"]
    assert (out / "merges.txt").read_text() == "merges.txt"
    config = config_of(out)
    assert config["dtype"] == config["text_config"]["torch_dtype"] == "float16"


def test_an_unchanged_config_keeps_its_bytes(model, tmp_path):
    wl.convert(model, tmp_path / "out")
    assert (tmp_path / "out/config.json").read_bytes() == (model / "config.json").read_bytes()


def test_the_options_of_a_load_apply(tmp_path):
    tensors = {"a.w": randn(4, 4).T, "a.n": torch.arange(3), "b.w": randn(2)}
    torch.save(tensors, tmp_path / "in.pt")
    over = write_file(tmp_path / "over.safetensors", {"a.n": torch.arange(5)})
    options = {"prefix": "a", "overlays": over, "rename": str.upper, "slices": {"a.w": slice(2)}}
    wl.convert(tmp_path / "in.pt", out := tmp_path / "out.safetensors", **options)
    assert_same(load_file(out), {"A.W": tensors["a.w"][:2], "A.N": torch.arange(5)})


@pytest.mark.filterwarnings("ignore:The ModelSpec metadata lacks")
def test_metadata_is_carried_but_no_stale_hash(tmp_path):
    stale = {"modelspec.hash_sha256": "0x0", "modelspec.hash_md5": "0", "sshs_model_hash": "0"}
    notes = stale | {"modelspec.title": "old", "mine": "kept"}
    source = write_file(tmp_path / "in.safetensors", layers(), notes)
    wl.convert(source, tmp_path / "out", {"modelspec.title": "new"}, dtype="f32")
    read_folder(tmp_path / "out")
    found = wl.open(tmp_path / "out").metadata
    del found["modelspec.hash_sha256"]
    assert found == {"format": "pt", "modelspec.title": "new", "mine": "kept"}


def test_merged_from_holds_titles_or_else_file_names(model, tmp_path):
    factors = {"layers.0.lora_A.weight": randn(2, 32), "layers.0.lora_B.weight": randn(32, 2)}
    titled = write_file(tmp_path / "a.safetensors", factors, {"modelspec.title": "SQL"})
    bare = write_file(tmp_path / "chat.safetensors", factors)
    wl.convert(model, out := tmp_path / "out.safetensors", lora={titled: 1, bare: 0.5})
    assert metadata_of(out)["modelspec.merged_from"] == "SQL, chat"


def test_a_diffusers_model_keeps_the_name_that_its_library_looks_for(tmp_path):
    source = write_file(tmp_path / "diffusion_pytorch_model.fp16.safetensors", layers())
    wl.convert(source, tmp_path / "out")
    assert (tmp_path / "out/diffusion_pytorch_model.safetensors").exists()


def test_the_command_writes_modelspec_and_needs_force(model, tmp_path, capsys):
    arguments = ["convert", model, tmp_path / "out", "--max-shard-size", "9kB", "--dtype", "bf16"]
    arguments += ["--preset", "hunyuan-video-lora", "--resolution", "640,480", "--tags", "a,b"]
    status, out, _ = command(capsys, *arguments, "--json")
    assert status == 0
    assert json.loads(out)["files"][-1] == "model.safetensors.index.json"
    assert_same(read_folder(tmp_path / "out"), layers())
    found = metadata_of(tmp_path / "out/model-00002-of-00002.safetensors")
    assert (found["modelspec.resolution"], found["modelspec.tags"]) == ("640x480", "a,b")
    assert found["modelspec.architecture"] == "hunyuan-video/lora"
    status, _, error = command(capsys, *arguments)
    assert status == 1
    assert "--force" in error
    assert command(capsys, *arguments, "--force")[0] == 0


@pytest.mark.resources
def test_memory_stays_within_the_staging_and_a_tensor(tmp_path):
    write_file(tmp_path / "in.safetensors", {f"w{n}": torch.ones(1 << 20) for n in range(64)})
    write_file(tmp_path / "tiny.safetensors", layers())
    code = """
        import re, sys, weight_loader as wl
        def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        wl.convert(sys.argv[1] + "/tiny.safetensors", sys.argv[1] + "/first")
        before = peak()
        wl.convert(sys.argv[1] + "/in.safetensors", sys.argv[1] + "/out", staging_bytes=32 << 20)
        print(peak() - before)
    """
    assert int(run_python(code, tmp_path)) << 10 < 48 << 20
    for path in tmp_path.rglob("*.safetensors"):
        path.unlink()


def check_against_peft(source, kind, targets, tmp_path, dtype, shard_size, grow=0):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    base = kind.from_pretrained(source, dtype=torch.float32)
    if grow:
        base.resize_token_embeddings(base.config.vocab_size + grow, mean_resizing=False)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=targets)).eval()
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.normal_(std=0.05)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=bool(grow))
    out = tmp_path / "out"
    wl.convert(source, out, lora=tmp_path / "adapter", dtype=dtype, max_shard_size=shard_size)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert {tensor.dtype for tensor in read_folder(out).values()} == {dtype}
    served, info = kind.from_pretrained(out, output_loading_info=True)
    assert served.dtype == dtype
    assert not any(info.values())

    inputs = {"input_ids": torch.tensor([[1, 7, 20, 3, 30]])}
    if base.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        expected, actual = adapted(**inputs).logits, served.float()(**inputs).logits
        with adapted.disable_adapter():
            effect = (adapted(**inputs).logits - expected).abs().max()
    assert (actual - expected).abs().max() < effect * (0.02 if dtype is torch.float16 else 1e-3)
    return out


def tiny_llama(folder):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=40, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder, transformers.LlamaForCausalLM


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("target", ["q_proj", "lm_head", "embed_tokens"])
def test_a_fused_model_matches_peft_and_is_untied_only_if_need_be(tmp_path, target):
    source, kind = tiny_llama(tmp_path / "base")
    out = check_against_peft(source, kind, [target], tmp_path, torch.float32, "3kB")
    assert config_of(out)["tie_word_embeddings"] is (target == "q_proj")


def test_an_adapter_with_a_larger_vocabulary_updates_the_config(tmp_path):
    source, kind = tiny_llama(tmp_path / "base")
    with pytest.warns(UserWarning, match="no tokenizer was found"):
        out = check_against_peft(source, kind, ["q_proj"], tmp_path, torch.float32, "3kB", grow=4)
    assert config_of(out)["vocab_size"] == 44


@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_untied_t5_still_scales_its_output(tmp_path):
    transformers = pytest.importorskip("transformers")
    kind = transformers.T5ForConditionalGeneration
    config = transformers.T5Config(vocab_size=40, d_model=16, d_kv=4, d_ff=8, num_layers=1)
    kind(config).save_pretrained(tmp_path / "base")
    check_against_peft(tmp_path / "base", kind, ["lm_head"], tmp_path, torch.float32, "3kB")


@pytest.mark.hub
@pytest.mark.resources
@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["q_proj", "lm_head", "embed_tokens"]])
def test_smollm2_in_f16_shards_opens_in_transformers_and_matches_peft(tmp_path, targets):
    transformers = pytest.importorskip("transformers")
    kind = transformers.AutoModelForCausalLM
    out = check_against_peft(SMOL, kind, targets, tmp_path, torch.float16, "100MB")
    tokenizers = map(transformers.AutoTokenizer.from_pretrained, (out, SMOL))
    ours, theirs = (tokenizer("Hello, world")["input_ids"] for tokenizer in tokenizers)
    assert ours == theirs
    for path in out.glob("*.safetensors"):
        path.unlink()


def test_a_second_model_in_the_sources_folder_gets_a_warning(tmp_path):
    wl.save(layers(), folder := tmp_path / "model")
    with pytest.warns(UserWarning, match="holds two models"):
        wl.convert(folder, folder / "fp16.safetensors")


def test_an_index_keeps_the_sources_folder_unambiguous(model, recwarn):
    wl.convert(model, model / "fp16.safetensors")
    assert not recwarn


def test_a_given_merged_from_is_kept_beside_the_fused_adapter(model, tmp_path):
    factors = {"layers.0.lora_A.weight": randn(2, 32), "layers.0.lora_B.weight": randn(32, 2)}
    adapter = write_file(tmp_path / "a.safetensors", factors, {"modelspec.title": "Style"})
    given = {"modelspec.merged_from": "z", "modelspec.title": "T"}
    with pytest.warns(UserWarning, match="lacks 'architecture', 'implementation', which"):
        wl.convert(model, out := tmp_path / "out.safetensors", given, lora=adapter)
    assert metadata_of(out)["modelspec.merged_from"] == "z, Style"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_was_saved_on_windows_is_written_as_utf_8(model, tmp_path, encoding):
    (model / "tokenizer.json").write_text(text := '{"é": 1}', encoding)
    wl.convert(model, tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_bytes() == text.encode()
    wl.save(layers(), tmp_path / "out2")
    (tmp_path / "out2/mine.json").write_text(text, encoding)
    wl.save(layers(), tmp_path / "out2", overwrite=True)
    assert (tmp_path / "out2/mine.json").read_bytes() == text.encode(encoding)


def test_an_adapter_that_would_be_of_no_use_or_of_another_strength_gets_a_warning(
    tmp_path, recwarn
):
    weights = write_peft(tmp_path / "a", factors()) / "adapter_model.safetensors"
    wl.convert(weights, write_peft(tmp_path / "same", factors()) / "half.safetensors")
    wl.convert(weights, tmp_path / "folder")
    assert not recwarn
    for folder in (tmp_path, write_peft(tmp_path / "b", factors(), lora_alpha=64)):
        with pytest.warns(UserWarning, match="without the adapter's adapter_config.json"):
            wl.convert(weights, folder / "half.safetensors")
    with pytest.warns(UserWarning, match="in shards, which neither PEFT"):
        wl.convert(weights, tmp_path / "sharded", max_shard_size=100)


def test_a_selection_that_leaves_out_an_untied_head_gets_a_warning(tmp_path):
    source, kind = tiny_llama(tmp_path / "base")
    adapt(kind.from_pretrained(source), tmp_path / "lora", target_modules=["embed_tokens"])
    with pytest.warns(UserWarning, match="leaves out 'lm_head.weight'"):
        wl.convert(source, tmp_path / "out", prefix="model", lora=tmp_path / "lora")
