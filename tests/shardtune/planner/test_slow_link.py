"""What a predicted search chooses for two hosts with a slow link."""

import shardtune

CLUSTER = """
hosts = 2
devices_per_host = 1
flops = "100 GFLOP/s"
memory = "4 GB"
memory_bandwidth = "30 GB/s"

[between_hosts]
latency = "40 us"
bandwidth = "200 Mb/s"
"""


def test_the_search_picks_a_pipeline_whose_schedule_hides_the_link(tmp_path):
    (cluster := tmp_path / "hosts.toml").write_text(CLUSTER)
    dims = {"batch": 2048, "width": 256, "hidden": 4096, "layers": 2}
    options = {"cluster": cluster, "predict_only": True, "out": tmp_path / "run"}
    results = shardtune.search("mlp", 2, dims=dims, train=True, trials=5, **options).results
    best = results.loc[results["predicted_ms"].idxmin()]
    assert (best["stages"], best["schedule"]) == (2, "gpipe")
    assert results.query("stages == 1")["predicted_ms"].min() > 1.4 * best["predicted_ms"]
