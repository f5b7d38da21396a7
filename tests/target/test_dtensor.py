from concurrent.futures import ThreadPoolExecutor

from tests.lora.handmade import Net, factors, state, write_peft
from tests.support import run_python, write_file


def test_each_of_three_ranks_reads_only_its_own_shard(tmp_path):
    write_file(tmp_path / "net.safetensors", state(Net()))
    write_peft(tmp_path / "dora", factors(dora=True), use_dora=True)
    write_peft(tmp_path / "head", factors(["lm_head"]))

    def run(rank):
        code = "import tests.target.on_ranks"
        run_python(code, tmp_path, rank, timeout=180, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
