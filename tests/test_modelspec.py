from datetime import datetime, timedelta, timezone

import pytest

from weight_loader.modelspec import build_metadata, hunyuan_video_lora


def test_what_is_not_given_is_left_out():
    assert build_metadata(title="T") == {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.title": "T",
    }


def test_every_field_becomes_text_under_its_key():
    texts = {key: key.upper() for key in ("architecture", "implementation", "title", "author")}
    texts |= {"description": "naïve", "license": "MIT", "data_format": "transformers"}
    built = build_metadata(
        **texts, tags=["a", "b c"], merged_from=("x", "y"), timestep_range=(0, 1000), date=0
    )
    expected = texts | {"tags": "a,b c", "merged_from": "x, y", "timestep_range": "0,1000"}
    expected |= {"date": "1970-01-01T00:00:00+00:00", "sai_model_spec": "1.0.0"}
    assert built == {f"modelspec.{key}": value for key, value in expected.items()}


@pytest.mark.parametrize(
    ("given", "expected"),
    [(given, "1280x720") for given in ((1280, 720), [1280, 720], "1280,720", " 1280 X 720")]
    + [(512, "512x512"), ("512", "512x512")],
)
def test_a_resolution_takes_any_usual_form(given, expected):
    assert build_metadata(resolution=given)["modelspec.resolution"] == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("2025-01-31T12:00:00Z", "2025-01-31T12:00:00+00:00"),
        (datetime(2025, 1, 31, tzinfo=timezone(timedelta(hours=9))), "2025-01-31T00:00:00+09:00"),
    ],
)
def test_a_date_keeps_its_zone(given, expected):
    assert build_metadata(date=given)["modelspec.date"] == expected


def test_a_date_with_no_zone_gets_the_local_one():
    written = datetime.fromisoformat(build_metadata(date="2025-01-31T12:00")["modelspec.date"])
    assert written.utcoffset() is not None
    assert written.timestamp() == datetime(2025, 1, 31, 12).timestamp()


@pytest.mark.parametrize(
    "fields",
    [
        *({"resolution": bad} for bad in ("wide", "1x2x3", 0, (1, 2, 3), 1.5, True, "-1x5")),
        *({"timestep_range": bad} for bad in ((9, 1), (-1, 5))),
        *({"date": bad} for bad in ("01/02/2024", float("nan"), [])),
        {"title": 3},
        {"tags": [1]},
    ],
)
def test_a_bad_field_is_refused_by_name(fields):
    with pytest.raises((TypeError, ValueError), match=next(iter(fields))):
        build_metadata(**fields)


def test_the_preset_describes_a_hunyuan_video_lora():
    assert hunyuan_video_lora(date=1700000000, author="A") == {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": "hunyuan-video/lora",
        "modelspec.implementation": "https://github.com/Tencent/HunyuanVideo",
        "modelspec.resolution": "1280x720",
        "modelspec.title": "LoRA@1700000000",
        "modelspec.date": "2023-11-14T22:13:20+00:00",
        "modelspec.author": "A",
    }
    assert hunyuan_video_lora(title="Mine")["modelspec.title"] == "Mine"
