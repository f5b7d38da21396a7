import pytest

from weight_loader.devices import host

GIB = 1 << 30


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "PROC", f"{tmp_path}/proc")
    monkeypatch.setattr(host, "SYS", f"{tmp_path}/sys")

    def write(files):
        for name, text in ({"proc/meminfo": f"MemAvailable: {64 << 20} kB\n"} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def test_an_ancestors_limit_counts_and_its_page_cache_does_not(system):
    system(
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": 8 * GIB,
            "sys/fs/cgroup/pod/memory.current": 7 * GIB,
            "sys/fs/cgroup/pod/memory.stat": f"inactive_file {2 * GIB}\nactive_file {GIB}",
        }
    )
    assert host.available_memory() == 4 * GIB


def test_a_version_1_container_sees_its_limit_at_the_root(system):
    system(
        {
            "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 2 * GIB,
            "sys/fs/cgroup/memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {GIB}",
        }
    )
    assert host.available_memory() == GIB


def test_without_a_limit_the_systems_figure_counts_and_without_that_nothing_is_refused(system):
    assert host.available_memory() is None
    host.check_memory(1 << 60)
    system({})
    assert host.available_memory() == 64 * GIB
