import pytest

from weight_loader.engines.serving.folders import list_adapters, named_as_in_folder
from weight_loader.engines.serving.settings import parse_mix, parse_settings


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"thread": 2}, "no key 'thread'; its keys are io, threads"),
        ({"io": "fast"}, "io must be one of"),
        ({"threads": 0}, "threads must be 1 or more"),
        ({"keep": "gpu"}, "keep must be one of"),
        ({"source": 3}, "source must be a str"),
        ({"lora": ["a"]}, "give an adapter's path"),
        ({"lora": {"a": "much"}}, "must be a number"),
    ],
)
def test_a_wrong_extra_config_is_refused(extra, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        parse_settings(extra)


def test_an_adapters_name_hides_the_query_of_its_url():
    ((name, source, _),) = parse_mix("https://example.org/a.safetensors?signature=secret")
    assert name == "https://example.org/a.safetensors" and source.endswith("secret")


def test_only_adapters_inside_the_folder_have_names(tmp_path, monkeypatch):
    folder = tmp_path / "adapters"
    for path in ("peft", ".partial", "../outside"):
        (folder / path).mkdir(parents=True)
        (folder / path / "adapter_config.json").touch()
    (folder / "empty").mkdir()
    (folder / "single.safetensors").touch()
    (folder / "notes.txt").touch()
    (folder / "latest").symlink_to("peft")
    (folder / "away").symlink_to(tmp_path / "outside")
    assert list(list_adapters(folder)) == ["latest", "peft", "single"]

    monkeypatch.setenv("WEIGHT_LOADER_ADAPTERS", str(folder))
    mix = named_as_in_folder(parse_mix({folder / "peft": 1, tmp_path / "outside": 2}))
    assert [name for name, _, _ in mix] == ["peft", str(tmp_path / "outside")]
