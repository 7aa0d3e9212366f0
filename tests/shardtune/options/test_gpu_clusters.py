"""Presets, on the command line and in cluster files, and the calibration that stands for one."""

import pytest

import shardtune
from opgraph.errors import OptionError
from runtime.group import DeviceGroup
from shardtune.options.cluster_file import format_cluster, open_cluster, read_cluster
from shardtune.trials.calibration import calibrate_gpus
from strategy.cost.presets import PRESETS, preset
from tests.support.cli import invoke, refusal
from tests.support.torch_pool import TorchPool


def read(tmp_path, text):
    (tmp_path / "cluster.toml").write_text(text)
    return read_cluster(tmp_path / "cluster.toml")


@pytest.mark.parametrize("text", ["h100:4x8", "H100:4X8", " h100: 4 x 8"])
def test_the_short_form_is_the_file_with_a_device(text, tmp_path):
    assert open_cluster(text) == read(tmp_path, 'device = "H100"\nhosts = 4')
    assert open_cluster(text) == open_cluster("h100", devices=32)


def test_a_file_overrides_any_figure_and_keeps_the_rest(tmp_path):
    usual = preset("a100-40gb", 2, network="roce")
    found = read(
        tmp_path,
        """device = "a100-40gb"
        hosts = 2
        network = "roce"
        port = "100 Gb/s"
        memory = "30 GiB"
        [gpu]
        attention_flops = "100 TFLOP/s"
        [software]
        fused_kernels = true
        overlap = false
        [within_host]
        latency = "9 us"
        """,
    )
    assert (found.memory, found.gpu.attention_flops, found.overlaps) == (30 << 30, 1e14, False)
    assert found.within_host.latency == pytest.approx(9e-6) and found.software.fused_kernels
    assert found.between_hosts.bandwidth == usual.between_hosts.bandwidth / 2
    assert (found.flops, found.within_host.bandwidth) == (usual.flops, usual.within_host.bandwidth)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_can_be_written_out(name, tmp_path):
    text = format_cluster(preset(name, 2), "written")
    found = read(tmp_path, text)
    assert format_cluster(found, "written") == text and "device =" not in text
    assert found.gpu.attention_flops == pytest.approx(preset(name).gpu.attention_flops, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('device = "h900"', "the known ones are h100, a100-80gb, a100-40gb"),
        ('gpu = "h100"', 'write device = "h100"'),
        ('device = "h100"\nnetwork = "wifi"', "the known ones are infiniband, roce"),
        ('device = "h100"\nfused_kernels = true', r"It belongs under \[software\]"),
        ('device = "h100"\n[software]\noverlap = "no"', "not true or false"),
        ('device = "h100"\n[software]\nhosts = 2', "belongs above the first"),
    ],
)
def test_a_bad_preset_file_names_the_cause(text, cause, tmp_path):
    with pytest.raises(OptionError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("h900:8x8", "The presets are h100, a100-80gb, a100-40gb"),
        ("h100:64", "as in h100:4x8"),
        ("h100:0x8", "as in h100:4x8"),
        ("h100:9999x8", "the limit is"),
        ("missing.toml", "cannot read 'missing.toml'"),
    ],
)
def test_a_bad_short_form_names_the_cause(text, cause):
    assert cause in refusal("search", "mlp", "--cluster", text, "--predict-only")


def test_a_search_for_gpus_prices_the_job_for_pytorch(tmp_path):
    run = shardtune.search("mlp", cluster="h100:1x2", predict_only=True, trials=2, out=tmp_path)
    assert set(run.results["backend"]) == {"torch"} and run.results["predicted_ms"].min() > 0


@pytest.mark.report
def test_a_prediction_comes_with_the_presets_error_and_its_datasheets_rate(tmp_path):
    rows, width = 65_536, 8192
    dims = [f"--dim={name}" for name in (f"batch={rows}", f"width={width}", f"hidden={width}")]
    options = "--cluster", "h100:1x1", "--predict-only", "--dtype", "bfloat16", "--trials", 1
    summary = invoke("search", "mlp", *dims, *options, "--out", tmp_path).stdout
    shown, gpu = invoke("show", tmp_path).stdout, preset("h100").gpu
    for text in (summary, shown, (tmp_path / "report.html").read_text()):
        assert f"step time by {gpu.time_error:.0%} on average" in " ".join(text.split())
    seconds = shardtune.load(tmp_path).results["predicted_ms"][0] / 1e3
    assert f"MFU {4 * 2 * rows * width**2 / seconds / gpu.peak_flops:.1%}" in shown


def test_the_calibration_of_gpus_writes_a_presets_figures(ranks, tmp_path):
    """The same code as for CUDA, with small probes on PyTorch's CPU devices."""
    measured = calibrate_gpus(DeviceGroup(TorchPool(ranks, 2)), width=256)
    text, usual = (format_cluster(each, "") for each in (measured, preset("h100")))
    keys, usual_keys = ({line.split(" =")[0] for line in t.splitlines()} for t in (text, usual))
    assert usual_keys - keys == {"peak_flops"}  # that of an unknown device is unknown
    found = read(tmp_path, text)
    rates = found.flops, found.gpu.float32_flops, found.gpu.attention_flops
    assert all(1e7 < rate < 2e13 for rate in rates), "a CPU's rates, not the preset's"
    assert found.within_host.bandwidth < 100e9 and found.software.launch_cost > 1e-7
