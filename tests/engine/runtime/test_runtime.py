"""What `auto` picks, and what a run says about the machine that it is given."""

import pytest
import torch

from cpns.configs.errors import UserError
from cpns.engine.runtime.choices import resolve_runtime
from cpns.engine.runtime.ranks import join_ranks
from support import CPU, tiny_config, train

PROCESSORS = {
    "Skylake": {},
    "Zen 3": {"sse4a": True},
    "Zen 5": {"sse4a": True, "avx512_bf16": True},
    "Cooper Lake": {"avx512_bf16": True},
    "Sapphire Rapids": {"avx512_bf16": True, "amx_bf16": True},
}


def pretend(monkeypatch, processor, amx_allowed=True):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: PROCESSORS[processor])
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: amx_allowed)


@pytest.mark.parametrize("amx_allowed", [True, False])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_cpu_takes_bf16_only_where_it_is_faster_and_never_compiles_unasked(
    monkeypatch, processor, amx_allowed
):
    config = tiny_config("runtime.precision=auto")
    pretend(monkeypatch, processor, amx_allowed)
    runtime = resolve_runtime(config, CPU, planned_steps=lambda: 10**7)
    faster = processor == "Zen 5" or (processor == "Sapphire Rapids" and amx_allowed)
    assert (runtime.precision, runtime.compile) == ("bf16" if faster else "fp32", False)


@pytest.mark.parametrize(
    ("first", "second", "wanted", "expected"),
    [
        ("Zen 5", "Cooper Lake", "auto", "bf16"),
        ("Skylake", "Zen 5", "auto", "fp32"),
        ("Zen 5", "Skylake", "auto", "fp32"),
        ("Zen 5", "Zen 5", "fp32", "fp32"),
    ],
)
def test_a_resumed_run_keeps_its_precision_where_it_can(
    tmp_path, monkeypatch, first, second, wanted, expected
):
    settings = ("method=der", "plugin=none", "run.keep_images=false")
    pretend(monkeypatch, first)
    train(tmp_path, *settings, "runtime.precision=auto", "scenario.max_tasks=1")
    pretend(monkeypatch, second)
    results = train(tmp_path, *settings, f"runtime.precision={wanted}", "scenario.max_tasks=2")
    assert results["runtime"]["precision"] == expected


@pytest.mark.parametrize("gpus", [1, 8])
def test_a_run_that_leaves_gpus_unused_says_how_to_use_them(monkeypatch, caplog, gpus):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    with join_ranks("cuda"):
        assert ("1 of the node's 8 GPUs" in caplog.text and "--nproc-per-node gpu" in caplog.text) == (
            gpus > 1
        )


def test_ranks_that_cannot_connect_are_told_of_the_network_interface(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("Gloo connectFullMesh failed with Connection refused\nframe #0")

    for name, value in {
        "WORLD_SIZE": "2",
        "RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "init_process_group", refuse)
    with pytest.raises(UserError, match=r"Connection refused\n.*GLOO_SOCKET_IFNAME"), join_ranks("cpu"):
        pass
