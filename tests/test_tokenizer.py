import io
import random
import sys

import pytest

import weight_loader as wl
from tests.sources.server import digest, isolate, serving
from tests.support import run_python
from weight_loader import tokenizer
from weight_loader.sources import LocalFolder

sentencepiece = pytest.importorskip("sentencepiece")

TEXT = "The quick brown fox, naïve and 速い, jumps over 13 dogs."
PIECES = 60


@pytest.fixture(scope="module")
def trained():
    rng, model = random.Random(0), io.BytesIO()
    lines = [" ".join(rng.choices(TEXT.split(), k=8)) for _ in range(50)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=PIECES,
        model_type="bpe",
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return model.getvalue()


@pytest.fixture
def file(tmp_path, trained):
    (tmp_path / "www").mkdir()
    (tmp_path / "www/tokenizer.model").write_bytes(trained)
    return tmp_path / "www/tokenizer.model"


@pytest.fixture
def ids(trained):
    return sentencepiece.SentencePieceProcessor(model_proto=trained).encode(TEXT)


@pytest.fixture
def server(file, tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tokenizer, "_fetched", {})
    for table in ("_tokenizers", "_tokenizer_of"):
        monkeypatch.setattr(tokenizer, table, dict(getattr(tokenizer, table)))
    with serving(file.parent) as server:
        server.link = f"{server.url}/{file.name}?sig=SECRET"
        yield server


def cached(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.hub
def test_t5_gives_sentencepieces_own_ids():
    from huggingface_hub import hf_hub_download

    oracle = sentencepiece.SentencePieceProcessor(
        model_file=hf_hub_download("google-t5/t5-small", "spiece.model")
    )
    assert wl.load_tokenizer("google-t5/t5-small").encode(TEXT) == oracle.encode(TEXT)


def test_a_file_and_its_folder_give_one_shared_processor(file, ids):
    assert wl.load_tokenizer(file).encode(TEXT) == ids
    assert wl.load_tokenizer(str(file.parent), digest(file)) is wl.load_tokenizer(file)


def test_the_proto_holds_the_pieces(file):
    pytest.importorskip("google.protobuf")
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(file))
    pieces = [piece.piece for piece in tokenizer.load_model_proto(file).pieces]
    assert pieces == [oracle.id_to_piece(number) for number in range(PIECES)]


def test_a_nul_piece_is_in_the_proto_and_is_the_cause_of_a_refusal(file):
    messages = pytest.importorskip("sentencepiece.sentencepiece_model_pb2")
    (proto := messages.ModelProto.FromString(file.read_bytes())).pieces.add(piece="\0", score=-99)
    file.write_bytes(proto.SerializeToString())
    assert tokenizer.load_model_proto(file) == proto
    with pytest.raises(wl.CheckpointError, match=r"tokenizer\.model.*null character"):
        wl.load_tokenizer(file)


@pytest.mark.parametrize("content", [b"", b"<html>", b"version https://git-lfs.x", b"IQ== 0\n"])
def test_a_file_rewritten_with_what_is_no_model_is_refused(file, content):
    wl.load_tokenizer(file)
    file.write_bytes(content)
    with pytest.raises(wl.CheckpointError, match=r"tokenizer\.model is not a SentencePiece"):
        wl.load_tokenizer(file)


def test_a_model_cut_anywhere_among_its_pieces_is_refused(file, trained):
    for size in range(100, 500):
        file.write_bytes(trained[:size])
        with pytest.raises(wl.CheckpointError, match="cut short"):
            wl.load_tokenizer(file)


def test_the_pieces_of_a_folders_model_are_counted(file):
    folder = LocalFolder(str(file.parent))
    assert tokenizer._piece_count(folder) == PIECES
    file.write_bytes(b"IQ== 0\nIg== 1\n")
    assert tokenizer._piece_count(folder) is None
    file.unlink()
    assert tokenizer._piece_count(folder) is None
    with pytest.raises(wl.CheckpointError, match="has no SentencePiece model"):
        wl.load_tokenizer(file.parent)


def test_a_hit_needs_no_network_and_a_corrupt_entry_is_fetched_again(server, file, ids, tmp_path):
    def load_as_a_new_process_would():
        tokenizer._fetched.clear()
        server.requests.clear()
        assert wl.load_tokenizer(server.link, digest(file)).encode(TEXT) == ids
        return len(server.requests)

    assert load_as_a_new_process_would() > 0
    assert load_as_a_new_process_would() == 0
    [entry] = cached(tmp_path)
    entry.write_bytes(b"rot")
    assert load_as_a_new_process_would() > 0
    assert entry.read_bytes() == file.read_bytes()


def test_a_wrong_hash_is_refused_and_caches_nothing(server, file, tmp_path):
    with pytest.raises(wl.CheckpointError, match=f"{digest(file)}, not the expected") as caught:
        wl.load_tokenizer(server.link, "0" * 64)
    assert "SECRET" not in str(caught.value)
    assert cached(tmp_path) == []


@pytest.mark.parametrize("sha256", [None, "abc", "../" * 21 + "a"])
def test_a_url_needs_a_hash(server, sha256):
    with pytest.raises(ValueError, match="sha256"):
        wl.load_tokenizer(server.link, sha256)
    assert server.requests == []


def test_an_unwritable_cache_does_not_stop_the_load(server, file, ids, tmp_path):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    assert wl.load_tokenizer(server.link, digest(file)).encode(TEXT) == ids


def test_eight_processes_at_once_leave_one_good_file(server, file, tmp_path):
    code = """
        import multiprocessing, sys
        import weight_loader as wl

        def fetch():
            barrier.wait()
            assert wl.load_tokenizer(sys.argv[1], sys.argv[2]).vocab_size() == int(sys.argv[3])

        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(8)
        children = [context.Process(target=fetch) for _ in range(8)]
        [child.start() for child in children]
        [child.join() for child in children]
        assert [child.exitcode for child in children] == [0] * 8
    """
    run_python(code, server.link, digest(file), PIECES)
    assert [entry.read_bytes() for entry in cached(tmp_path)] == [file.read_bytes()]


def test_a_registered_name_loads_and_cannot_be_taken_over(server, file, ids):
    tokenizer.register("acme/small", server.link, digest(file), ["acme-1"])
    assert tokenizer.get_tokenizer_name("acme-1") == "acme/small"
    assert wl.load_tokenizer("acme-1").encode(TEXT) == ids
    with pytest.raises(ValueError, match="already stands for"):
        tokenizer.register("other", server.link, digest(file), ["acme-1"])
    with pytest.raises(ValueError, match="already registered"):
        tokenizer.register("acme/small", server.link, "0" * 64)


@pytest.mark.parametrize("model", ["gemini-1.0-pro", "gemini-1.5-pro", "gemini-1.5-flash"])
def test_the_gemini_models_use_gemmas_tokenizer(model):
    names = {tokenizer.get_tokenizer_name(model + version) for version in ("", "-001", "-002")}
    assert names == {"google/gemma"}


def test_an_unknown_name_lists_the_known_ones(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=r"gemini-1\.5-flash-002"):
        tokenizer.get_tokenizer_name("gemini-9")
    with pytest.raises(wl.CheckpointError, match=r"gemini-1\.5-flash-002"):
        wl.load_tokenizer("gemini-9")


def test_without_sentencepiece_the_error_names_the_extra(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(wl.WeightLoaderError, match=r"weight-loader\[tokenizer\]"):
        wl.load_tokenizer(file)
