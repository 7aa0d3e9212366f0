"""Plans for absent hardware, cluster files, and the `strategies` and `solve` commands."""

import json
from pathlib import Path

import pytest

import shardtune
from opgraph.ir.sources import Seeded
from shardtune.common.quantities import parse_bandwidth, parse_bytes
from shardtune.options.cluster_file import format_cluster, read_cluster
from tests.support.cli import invoke, refusal

pytestmark = pytest.mark.usefixtures("no_devices")

EXAMPLES = sorted((Path(__file__).parents[3] / "examples" / "clusters").glob("*.toml"))
CLUSTER = """
hosts = 2
devices_per_host = 2
flops = "10 TFLOP/s"
memory = "16 GiB"
memory_bandwidth = "500 GB/s"

[within_host]
latency = "2 us"
bandwidth = "100 GB/s"

[between_hosts]
latency = "20 us"
bandwidth = "10 Gb/s"
"""


@pytest.fixture
def cluster(tmp_path):
    (path := tmp_path / "cluster.toml").write_text(CLUSTER)
    return path


def predict(out, cluster, model="mlp", **options):
    options = {"train": True, "trials": 6, **options}
    return shardtune.search(model, out=out, cluster=cluster, predict_only=True, **options)


def test_predictions_load_no_weights_and_are_labelled(tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(Seeded, "load", lambda *_: pytest.fail("a weight was loaded"))
    result = invoke(
        "search",
        "llama",
        "--cluster",
        cluster,
        "--predict-only",
        "--trials",
        4,
        "--out",
        tmp_path / "run",
    )
    run = shardtune.load(tmp_path / "run")
    assert set(run.results["status"]) == {"predicted"}
    assert run.results[["step_ms", "peak_bytes", "max_error"]].isna().all(axis=None)
    times = run.results["predicted_ms"]
    assert 0.99 * times[run.best.trial] <= times.min()
    assert run.best.step_ms is None
    assert "predicted" in result.stdout
    assert "step ms" not in result.stdout


def test_a_seed_reproduces_a_predicted_search(tmp_path, cluster):
    first, again, other = (
        predict(
            tmp_path / str(n), cluster, seed=seed, trials=7, sampler="random", dims={"layers": 1}
        ).results.drop(columns="finished_at")
        for n, seed in enumerate((1, 1, 2))
    )
    assert first.equals(again)
    assert not first.equals(other)


def test_bfloat16_is_priced_with_its_master_weights(tmp_path, cluster):
    dims, weights = {"batch": 4, "width": 4096, "hidden": 4096, "layers": 4}, 8 * 4096**2
    peaks = [
        predict(
            tmp_path / dtype, cluster, dims=dims, optimizer="adam", dtype=dtype, trials=1
        ).results["predicted_peak_bytes"][0]
        for dtype in ("float32", "bfloat16")
    ]
    # Either way the update reads a float32 weight, two moments and a gradient. In bfloat16, the
    # last gradient also exists in 16 bits while it is widened.
    assert peaks == pytest.approx([weights * 16, weights * 16 + 2 * 4096**2], rel=0.01)


def test_the_known_best_plans_are_found(tmp_path, cluster):
    """Few rows and large weights want Megatron's split; many rows want the batch split."""

    def best(name, **dims):
        return predict(tmp_path / name, cluster, devices=2, dims=dims, trials=3).best.strategies

    wide, tall = (
        best("wide", batch=32, width=2048, hidden=8192),
        best("tall", batch=65536, hidden=512),
    )
    assert wide["layers.0.up.MatMul"] == ((1, 1), (1, 2))
    assert wide["layers.0.down.MatMul"] == ((1, 2), (2, 1))
    assert tall["layers.0.up.MatMul"] == tall["layers.0.down.MatMul"] == ((2, 1), (1, 1))


def test_a_tighter_limit_trades_time_for_memory(tmp_path, cluster):
    def best(limit):
        dims = {"batch": 16384, "width": 1024, "hidden": 4096, "layers": 8}
        run = predict(
            tmp_path / str(limit),
            cluster,
            dims=dims,
            optimizer="adam",
            memory_limit=limit,
            trials=3,
        )
        return run.results.iloc[run.best.trial]

    free = best(None)
    tight = best(int(free["predicted_peak_bytes"] * 0.85))
    assert tight["predicted_peak_bytes"] <= free["predicted_peak_bytes"] * 0.85
    assert tight["predicted_ms"] >= free["predicted_ms"]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GiB", 2**31),
        ("2 GB", 2e9),
        ("2g", 2**31),
        (" 1.5 mb ", 1.5e6),
        ("512Mi", 2**29),
        ("1e6", 1e6),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["25 GB/s", "200 Gb/s", "200Gbps", "200 Gbit/s", "25 GBps"])
def test_bandwidths_in_bytes_or_bits(text):
    assert parse_bandwidth(text) == 25e9


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("memory_bandwidth", "memory_bandwith", "Did you mean 'memory_bandwidth'"),
        ("[between_hosts]", "[between_host]", "Did you mean 'between_hosts'"),
        ('"16 GiB"', "16", "'memory' is 16: it has no unit"),
        ('"16 GiB"', '"16"', "'memory' is '16': it has no unit"),
        ('"16 GiB"', "16 GiB", "need quotes"),
        ('"16 GiB"', '"1,5 GiB"', "'memory' is '1,5 GiB'"),
        ("hosts = 2", 'hosts = "two"', "'hosts' is 'two'"),
        ("hosts = 2", 'hosts = "2"', "remove the quotes"),
        ("[within_host]", "[within_host", "column 13).\n"),
        ('"10 Gb/s"', '"10 gb/s"', "'between_hosts.bandwidth' is '10 gb/s'"),
        ('"2 us"', '"2 GB"', "'within_host.latency'"),
        ('flops = "10 TFLOP/s"', "", "'flops' is missing"),
        ("hosts = 2", "format = 2", "newer shardtune"),
        ("hosts = 2", "hosts = 100000", "the limit is"),
    ],
)
def test_a_bad_cluster_file_names_the_key(old, new, cause, cluster):
    cluster.write_text(CLUSTER.replace(old, new, 1))
    assert cause in refusal("search", "mlp", "--cluster", cluster, "--predict-only")


def test_a_cluster_file_from_windows_reads_the_same(cluster):
    clean = read_cluster(cluster)
    cluster.write_bytes(CLUSTER.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_cluster(cluster) == clean
    cluster.write_text(format_cluster(clean, "written"))
    assert format_cluster(read_cluster(cluster), "written") == cluster.read_text()


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_example_clusters_read(path):
    assert read_cluster(path).devices >= 4
    assert read_cluster(path).gpu or "atasheet" in path.read_text()


def strategies(*arguments):
    return json.loads(invoke("strategies", *arguments, "--json").stdout)


def test_a_dynamic_fill_divides_only_its_constant_size():
    [found] = strategies("FillV2", "--shape=-1,16", "--devices", 8, "--strategy", "((1,8),())")
    assert (found["dev_matrix"], found["input_maps"]) == ([1, 8], [[1, 0], []])
    assert (found["out_map"], found["local_shape"]) == ([1, 0], [-1, 2])
    message = refusal(
        "strategies", "FillV2", "--shape=-1,16", "--devices", 8, "--strategy", "((2,4),())"
    )
    assert "dynamic" in message
    assert "((1,8),()) is valid" in message


def test_matmul_strategies():
    matmul = "MatMul", "--shape", "16,24", "--shape", "24,8", "--devices"
    assert len(strategies(*matmul, 1)) == 1
    assert len(strategies(*matmul, 3)) == 4
    assert len(strategies(*matmul, 6, "--all-devices")) == 10
    [found] = strategies(*matmul, 8, "--strategy", "((2,2),(2,1))", "--out-strategy", "((4,1))")
    assert (found["dev_matrix"], found["collective"]) == ([2, 2, 1, 2], "ReduceScatter")
    assert "split alike" in refusal("strategies", *matmul, 8, "--strategy", "((1,2),(4,1))")
    assert "Did you mean MatMul" in refusal("strategies", "MatMull", *matmul[1:], 2)


@pytest.mark.parametrize(
    ("arguments", "local_shape"),
    [
        ("MatMul --shape=8,-1 --shape=-1,4 --strategy=((1,1),(1,2))", [8, 2]),
        (
            "MatMul --shape=8,6 --shape=6,4 --attr=transpose_b=false --strategy=((1,1),(1,2))",
            [8, 2],
        ),
        ("MatMul --shape=8,6 --shape=4,6 --attr=transpose_b=true --strategy=((1,1),(2,1))", [8, 2]),
        ("Reshape --shape=-1,16 --shape=-1,4,4 --strategy=((1,2),)", [-1, 2, 4]),
        ("Reshape --shape=-1,-1,16 --shape=-1,16 --strategy=((1,1,2),)", [-1, 8]),
    ],
)
def test_dynamic_sizes_and_flags_as_people_write_them(arguments, local_shape):
    [found] = strategies(*arguments.split(), "--devices", 2)
    assert found["local_shape"] == local_shape


def test_solve_keeps_within_the_memory_limit(tmp_path):
    nodes = {"intervals": [[0, 2], [1, 3]], "costs": [[1, 5], [1, 7]], "usages": [[9, 2], [9, 2]]}
    edges = {"nodes": [[0, 1]], "costs": [[0, 0, 1, 0]]}
    path = tmp_path / "problem.json"
    path.write_text(json.dumps({"problem": {"nodes": nodes, "edges": edges, "usage_limit": 12}}))
    answer = json.loads(invoke("solve", path, "--timeout", 10, "--json").stdout)
    assert (answer["cost"], answer["strategies"]) == (7, [1, 0])
    assert 2 <= answer["lower_bound"] <= 7
    assert "absent.json" in refusal("solve", tmp_path / "absent.json", "--timeout", 1)
