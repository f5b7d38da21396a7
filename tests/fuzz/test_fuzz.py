import pytest

from tests.fuzz.__main__ import TARGETS
from tests.fuzz.engine import survives


@pytest.mark.filterwarnings("ignore:Detected pickle protocol", "ignore:.*changes nothing")
@pytest.mark.parametrize("target", TARGETS.values(), ids=list(TARGETS))
def test_a_mutated_file_loads_or_gives_one_of_our_errors(target, tmp_path):
    for module in target.needs:
        pytest.importorskip(module)
    seeds = target.seeds(tmp_path)
    for seed in seeds:
        target.run(seed, tmp_path)
    assert {survives(target, seeds, tmp_path, case) for case in range(target.cases)} == {
        True,
        False,
    }
