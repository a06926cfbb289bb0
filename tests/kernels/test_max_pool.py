import json
import random

import pytest
import torch
from torch.nn import functional as F

from compile_targets import SHARED_MEMORY_LIMIT, compile_for, resource_usage, run_without_interpreter
from cpns.kernels.max_pool import op
from cpns.kernels.max_pool.api import pool_stems
from cpns.kernels.max_pool.check import check_pool_kernel
from cpns_oracle import BACKENDS, DEVICE


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(8))
def test_each_stem_gets_what_its_own_layers_would_give(backend, seed):
    draw = random.Random(seed)
    rows, stems, height, width = (draw.randint(1, most) for most in (3, 4, 12, 12))
    channels, dtype = draw.choice([5, 64]), draw.choice([torch.float32, torch.float16])
    torch.manual_seed(seed)
    maps = torch.randn(rows, stems * channels, height, width, device=DEVICE, dtype=dtype) - 1
    bias = torch.randn(stems * channels, device=DEVICE, dtype=dtype)
    maps[0, 0, 0, 0] = torch.nan
    found = pool_stems(maps, bias, stems, backend)
    expected = F.max_pool2d((maps + bias[:, None, None]).relu(), 3, 2, 1).chunk(stems, dim=1)
    torch.testing.assert_close(found, list(expected), rtol=0, atol=0, equal_nan=True)
    assert all(part.is_contiguous(memory_format=torch.channels_last) for part in found)


def describe_build(sm):
    from cpns.kernels.max_pool.op import PIXELS_PER_PROGRAM, pool_stems_kernel

    arguments = dict.fromkeys(("maps", "bias", "output"), torch.empty(8, dtype=torch.bfloat16))
    arguments |= {"pixels": 3136, "H": 112, "W": 112, "stems": 4, "C": 64, "BLOCK_CHANNELS": 64}
    compiled = compile_for(pool_stems_kernel, sm, arguments | {"BLOCK_PIXELS": PIXELS_PER_PROGRAM})
    return resource_usage(compiled) | {"wide_loads": compiled.asm["ptx"].count("ld.global.v4")}


@pytest.mark.slow
def test_it_compiles_for_every_gpu_and_reads_sixteen_bytes_at_once():
    pytest.importorskip("triton")
    for build in run_without_interpreter(__file__):
        assert build["stack"] == 0 and build["wide_loads"] >= 9


if __name__ == "__main__":
    print(json.dumps([describe_build(sm) for sm in SHARED_MEMORY_LIMIT]))


def test_the_start_up_check_passes_and_notices_swapped_stems(monkeypatch):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    check_pool_kernel(device, torch.float16)
    right = op.pool_stems_triton
    monkeypatch.setattr(op, "pool_stems_triton", lambda *given: right(*given).flip(0))
    with pytest.raises(RuntimeError, match="disagrees"):
        check_pool_kernel(device, torch.float16)
