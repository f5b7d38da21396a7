import io
import json

import pytest
import torch

import weight_loader as wl
from tests.export.outputs import command, read_folder
from tests.support import assert_same, randn, write_file

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

OLD = ["<unk>", "<s>", "</s>", "cat", "dog", "fish"]
NEW = ["dog", "<unk>", "bird", "<eos>", "cat", "<s>"]


def write_tokenizer(folder, pieces, added=(), unigram=False, **roles):
    if unigram:
        model = tokenizers.models.Unigram([(p, -1.0) for p in pieces], pieces.index("<unk>"))
    else:
        model = tokenizers.models.WordLevel({p: n for n, p in enumerate(pieces)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_tokens(list(added))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)
    wrapped.save_pretrained(folder)
    return folder


def write_model(folder, rows, tied=False):
    sizes = {"hidden_size": 12, "intermediate_size": 20, "num_attention_heads": 2}
    ids = {"bos_token_id": 1, "eos_token_id": [2, 6], "pad_token_id": 5}
    config = transformers.LlamaConfig(
        vocab_size=rows, num_hidden_layers=1, tie_word_embeddings=tied, **sizes, **ids
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("unigram", "rows", "tied"), [(False, 7, True), (True, 16, False)])
def test_the_new_model_gives_each_kept_piece_its_old_logit(tmp_path, capsys, unigram, rows, tied):
    source = write_tokenizer(tmp_path / "old", OLD, ["<tool>"], unigram)
    (source / "merges.txt").write_text("stale")
    new = write_tokenizer(tmp_path / "new", NEW, ["<x>", "<tool>"], unigram, eos_token="<eos>")
    before, out = write_model(source, rows, tied), tmp_path / "out"
    status, text, warned = command(capsys, "warm-start", source, out, "--new-tokenizer", new)
    assert status == 0
    assert "2 dropped: '</s>', 'fish'" in text
    assert "pad_token_id has the id 5 ('fish')" in warned

    after = transformers.AutoModelForCausalLM.from_pretrained(out)
    kept = ["<s>", "cat", "<tool>", "dog"]
    old_ids, new_ids = (
        transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(kept)
        for folder in (source, out)
    )
    assert (old_ids, new_ids) == ([1, 3, 6, 4], [5, 4, 7, 0])
    torch.testing.assert_close(
        after(torch.tensor([new_ids])).logits[..., new_ids],
        before(torch.tensor([old_ids])).logits[..., old_ids],
    )
    assert after.config.vocab_size == 8
    for config in (after.config, after.generation_config):
        assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (5, [3, 7], None)
    assert not (out / "merges.txt").exists()


def test_sentencepiece_models_move_rows_by_piece(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    processors = []
    for name, text in (("a.model", "the cat sat"), ("b.model", "a hat on those cats")):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]),
            model_writer=(model := io.BytesIO()),
            model_type="char",
            minloglevel=2,
        )
        (tmp_path / name).write_bytes(model.getvalue())
        processors.append(sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()))
    old, new = processors
    table = randn(4, len(old))
    source = write_file(tmp_path / "in.safetensors", {"table": table})
    arguments = {"tensors": {"table": {1: "vocabulary"}}, "fill": {"table": "zeros"}}
    pair = tmp_path / "a.model", tmp_path / "b.model"
    wl.warm_start(source, tmp_path / "out", vocabulary=pair, **arguments)
    known = {old.id_to_piece(n): table[:, n] for n in range(len(old))}
    columns = [known.get(new.id_to_piece(n), torch.zeros(4)) for n in range(len(new))]
    assert_same(read_folder(tmp_path / "out"), {"table": torch.stack(columns, 1)})
    assert (tmp_path / "out/tokenizer.model").read_bytes() == pair[1].read_bytes()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"wte.weight": randn(5, 2)}, "5 rows.*6 pieces"),
        ({"wte.weight": randn(5000, 2)}, "trained with"),
        ({"table": randn(6, 2)}, "named like an embedding"),
    ],
)
def test_a_tokenizer_that_does_not_fit_is_refused(tmp_path, tensors, message):
    pair = write_tokenizer(tmp_path / "old", OLD), write_tokenizer(tmp_path / "new", NEW)
    source = write_file(tmp_path / "in.safetensors", tensors)
    with pytest.raises(wl.MismatchError, match=message):
        wl.warm_start(source, tmp_path / "out", vocabulary=pair)
    assert not (tmp_path / "out").exists()


def test_lists_of_ids_follow_and_an_unknown_tensor_of_that_length_is_pointed_out(tmp_path):
    source, new = write_tokenizer(tmp_path / "old", OLD), write_tokenizer(tmp_path / "new", NEW)
    write_file(source / "model.safetensors", {"wte.weight": randn(6, 2), "prior": randn(6)})
    config = {"text_config": {"vocab_size": 6, "bad_words_ids": [[3, 4], [3, 5]]}}
    config |= {"audio_config": {"vocab_size": 99, "bos_token_id": 1}, "image_token_index": 4}
    (source / "config.json").write_text(json.dumps(config | {"eos_token_id": 2}))
    (new / "config.json").write_text('{"eos_token_id": 3}')
    with pytest.warns(UserWarning, match="'prior'"), pytest.warns(UserWarning, match="'fish'"):
        wl.warm_start(source, tmp_path / "out", vocabulary=(source / "model.safetensors", new))
    config["text_config"]["bad_words_ids"], config["image_token_index"] = [[4, 0]], 0
    assert json.loads((tmp_path / "out/config.json").read_text()) == config | {"eos_token_id": 3}


def test_a_tokenizer_that_leans_on_its_models_config_keeps_its_special_tokens(tmp_path):
    write_model(source := write_tokenizer(tmp_path / "old", OLD), 6)
    new = write_tokenizer(tmp_path / "new", NEW)
    (new / "tokenizer_config.json").write_text("{}")
    config = {"model_type": "gpt2", "bos_token_id": 5, "eos_token_id": 3}
    (new / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="left out"):
        wl.warm_start(source, tmp_path / "out", vocabulary=(source, new))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (tokenizer.bos_token, tokenizer.eos_token, len(tokenizer)) == ("<s>", "<eos>", 6)


def test_a_source_with_no_tokenizer_asks_for_the_old_one(tmp_path):
    wl.save({"embed.weight": randn(6, 2)}, source := tmp_path / "old")
    with pytest.raises(wl.CheckpointError, match="--old-tokenizer"):
        wl.warm_start(source, tmp_path / "out", vocabulary=(source, source))


def test_an_old_tokenizer_that_is_not_the_models_own_gets_a_warning(tmp_path):
    wl.save({"embed.weight": randn(6, 2)}, source := tmp_path / "old")
    other = write_tokenizer(tmp_path / "other", NEW)
    with pytest.warns(UserWarning, match="not swapped"):
        wl.warm_start(write_tokenizer(source, OLD), tmp_path / "out", vocabulary=(other, source))
