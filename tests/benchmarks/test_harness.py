"""The harness reports what happened: these tests hold its checks, never a speed."""

import json
import os
import shutil
import sys
from functools import partial

import pytest
import torch

if sys.platform != "linux":
    pytest.skip("the benchmarks read Linux's /proc", allow_module_level=True)
pytest.importorskip("safetensors")

from benchmarks import chart, data, load, loaders, memory, report, targets
from benchmarks import open as open_benchmark
from benchmarks.digests import difference, digest, digest_all
from benchmarks.trials import Comparison, Conditions, Contender, Result, Sample, compare


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("bench-data")


def run(benchmark, root, out, *arguments):
    status = benchmark.main([*arguments, "--trials=1", f"--data={root}", f"--out={out}"])
    (record,) = out.glob("*.json")
    assert "## Method" in record.with_suffix(".md").read_text()
    return status, json.loads(record.read_text())


def timed(case, **seconds):
    """A comparison from keywords of the form ROLE_NAME=seconds; None is a failure."""
    results = [
        Result(name, name.split("_")[0], (Sample(value, 1, 0, 0, 0),))
        if value
        else Result(name, name.split("_")[0], problem="failed: no reason")
        for name, value in seconds.items()
    ]
    return Comparison(case, Conditions((), 10**9), tuple(results))


def test_load_benchmark_measures_us_beside_safetensors(root, tmp_path):
    status, record = run(load, root, tmp_path, "--size=0.002", "--cases=cached-cast,mapped")
    assert status == 0
    for case in record["cases"]:
        rates = {result["name"]: result["gb_per_second"] for result in case["results"]}
        assert rates["weight_loader"] > 0
        assert rates["safetensors mmap"] > 0
    assert {target["verdict"] for target in record["targets"]} <= {"met", "missed"}
    assert not [problem for problem in record["problems"] if "wrong" in problem]


def test_open_benchmark_runs_at_three_counts(root, tmp_path):
    status, record = run(open_benchmark, root, tmp_path, "--tensors=50")
    assert status == 0
    assert [case["case"].split()[0] for case in record["cases"]] == ["5", "50", "100"]
    assert record["problems"] == []


def test_memory_benchmark_checks_loads_streams_and_one_layer(root, tmp_path):
    status, record = run(memory, root, tmp_path, "--size=0.002")
    assert status == 0
    kinds = {target["what"].split(",")[0] for target in record["targets"]}
    assert {"load", "stream", "one layer"} <= kinds


def test_a_contender_that_is_wrong_crashes_or_is_absent_gets_no_speed(root, tmp_path):
    good = data.rehearsal(root)
    bad = data.describe(shutil.copytree(good.source, tmp_path / "one-bit-off"))
    content = bytearray(bad.files[-1].read_bytes())
    content[-1] ^= 1
    bad.files[-1].write_bytes(content)
    right, wrong = (loaders.mapping(loaders.Job(each), good)[1].prepare for each in (good, bad))
    contenders = [
        Contender("right", "peer", right),
        Contender("wrong", "ours", wrong),
        Contender("crashes", "peer", partial(os._exit, 7)),
        Contender("raises", "peer", partial(int, "many")),
        Contender("absent", "peer", right, "no_such_loader"),
    ]
    expected = loaders.reference(loaders.Job(good))

    outcome = compare("case", contenders, Conditions(good.files, good.nbytes), expected, trials=1)

    problems = {result.name: result.problem for result in outcome.results}
    assert problems["right"] is None
    assert problems["wrong"].startswith(f"wrong: 1 of {good.tensor_count} tensors differ")
    assert problems["crashes"] == "failed: the process died with status 7"
    assert problems["raises"].startswith("failed: ValueError")
    assert problems["absent"] == "not installed"
    assert outcome.ours_failed
    assert outcome.against_peer is None
    cells = report.comparison_table([outcome]).splitlines()[-1].split("|")[3:-1]
    assert [cell.strip() for cell in cells] == ["wrong", "failed", "failed", "not installed"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t.view(torch.float16),
        lambda t: t.reshape(-1, 5),
        lambda t: t.roll(1),
        lambda t: torch.cat([t[2048:4096], t[:2048], t[4096:]]),
        lambda t: torch.cat([t[4:8], t[:4], t[8:]]),
        lambda t: torch.cat([t[:-1], -t[-1:]]),
    ],
    ids=["dtype", "shape", "shifted", "pages swapped", "words swapped", "tail"],
)
def test_digest_notices(spoil):
    tensor = torch.randn(10_005, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert digest(tensor.clone()) == digest(tensor)
    assert digest(spoil(tensor)) != digest(tensor)


def test_missing_and_extra_tensors_are_differences():
    one = digest_all({"scalar": torch.tensor(1.0)})
    two = digest_all({"scalar": torch.tensor(1.0), "empty": torch.empty(0, 3)})
    assert difference(two, two) is None
    assert "empty is absent" in difference(one, two)
    assert "not absent" in difference(two, one)


def test_targets_are_judged_against_the_fastest_peer_and_the_slowest_hardware():
    cold = timed(
        "cold", ours=1, peer_slow=9, peer_fast=3, tuned=1.5, limit_disk=0.8, limit_link=0.1
    )
    assert cold.against_fastest("peer") == 3
    judged = {t.what: (t.measured, t.verdict) for t in targets.for_loading([cold], "cpu")}
    assert judged == {
        "cold, against the fastest peer": (1.5, "met"),
        "cold, against the bare disk": (0.8, "missed"),
    }


def test_a_limit_that_could_not_be_measured_gives_no_verdict():
    cold = timed("cold", ours=1, peer=2, limit_disk=None, limit_link=0.95)
    assert [t.verdict for t in targets.for_loading([cold], "cuda:0")] == ["met", "not measured"]


def test_chart_names_each_contender_and_its_failure(tmp_path):
    pytest.importorskip("matplotlib")
    groups = {"Cold": timed("cold", ours=1, peer_a=2, peer_b=None, limit_disk=0.8)}
    chart.draw(tmp_path / "chart", groups, "title", "subtitle")
    drawn = (tmp_path / "chart.svg").read_text()
    assert all(text in drawn for text in ("peer_b", "failed", "2.0x the fastest peer"))
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("argument", ["--cases=warm", "--device=cuda:99", "--size=0", "--trials=0"])
def test_a_bad_argument_is_refused_before_data_is_generated(argument, tmp_path, capsys):
    with pytest.raises(SystemExit):
        load.main([argument, f"--data={tmp_path}"])
    assert argument.split("=")[1] in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.iterdir())
