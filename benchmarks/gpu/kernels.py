"""Each kernel's bandwidth, in bytes read and written, beside a copy within the device."""

import sys
from functools import partial

import numpy as np
import torch

from benchmarks.gpu import common
from benchmarks.gpu.common import GPU
from benchmarks.report import figure
from weight_loader.delta import Delta
from weight_loader.dtypes import CASTABLE
from weight_loader.execute.factors import Uploads
from weight_loader.kernels import cast, fuse
from weight_loader.plan.reads import SEGMENT


def main() -> int:
    options = common.parse("kernels", __doc__)
    side = 8 * options.scale.hidden if not options.tiny else options.scale.hidden
    source = torch.randn(side, side, dtype=torch.bfloat16, device=GPU)
    target, flags = torch.empty_like(source), torch.zeros(1, dtype=torch.int32, device=GPU)
    segments = np.zeros(1, SEGMENT)
    segments["target"], segments["source_type"] = target.data_ptr(), CASTABLE[source.dtype]
    run = segments, np.array([source.data_ptr()]), np.array([source.nbytes]), np.zeros(1, int)

    kernels = {"copy": partial(target.copy_, source)}
    segments["target_type"] = CASTABLE[torch.float16]
    rows, launches = cast.make_tables(*run)[0]
    kernels["cast to f16"] = partial(cast.launch, torch.from_numpy(rows).to(GPU), launches, flags)
    segments["target_type"], deltas = CASTABLE[source.dtype], []
    for dtype in (torch.bfloat16, torch.float32):
        for rank in (16, 128):
            up, down = (torch.randn(s).to(dtype).float() for s in ((side, rank), (rank, side)))
            deltas.append(Uploads().delta(Delta.of(up, down), GPU, keep=False))
            table = fuse.make_table(*run, {0: deltas[-1]})
            words = torch.from_numpy(table.words()).to(GPU)
            label = f"fuse, rank {rank}, {str(dtype).removeprefix('torch.')} factors"
            kernels[label] = partial(fuse.launch, words, table.ranges[0], 1.0, flags)

    common.print_header("kernel", "GB/s")
    for label, launch in kernels.items():
        launch()
        seconds = common.median_seconds(launch, 3 * options.trials)
        common.print_row(label, [figure(2 * source.nbytes / seconds / 1e9)])
    return 0


if __name__ == "__main__":
    sys.exit(main())
