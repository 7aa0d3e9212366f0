"""The model of a GPU: its kernels and links, and a job as PyTorch runs it."""

from dataclasses import replace

import pytest

import shardtune
from opgraph.build.builder import Builder
from opgraph.frontends.builtin import llama
from opgraph.ir.graph import Phase
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import StepVariants
from shardtune.report.summary import caveats
from shardtune.storage.runs.reader import RunFolder
from strategy.cost.collectives import Group, collective_seconds
from strategy.cost.gpu_kernels import kernel_seconds
from strategy.cost.hardware import Software
from strategy.cost.memory import Use, footprints
from strategy.cost.model import CostModel
from strategy.cost.presets import PRESETS, evidence_for, preset
from strategy.cost.torch_kernels import CUBLAS_BYTES
from strategy.plan import Rewrites
from strategy.space.space import FactoredGraph, Request, Space

H100 = preset("h100")
FUSED = Software(fused_kernels=True)


def product_rate(m, k, n, dtype="bfloat16"):
    b = Builder()
    (node,) = b.finish({"y": b.input("a", (m, k), dtype) @ b.input("b", (k, n), dtype)}).nodes
    return 2 * m * k * n / kernel_seconds(H100, H100.gpu, node)


def test_products_slow_down_if_unaligned_small_or_in_float32():
    large = product_rate(8192, 4096, 50_304)
    assert 0.6 < large / H100.gpu.peak_flops < 0.85
    assert product_rate(8192, 4096, 50_257) < large / 4
    assert product_rate(50_257, 4096, 8192) > 0.95 * large  # rows may be of any number
    assert product_rate(8192, 4096, 50_304, "float32") < large / 10
    assert product_rate(512, 4096, 512) < large / 2


def test_the_solver_sees_that_a_split_breaks_alignment():
    """Halves of 4104 columns are 4 short of a multiple of 8, and of 4112 they are not."""

    def price_of_splitting_columns(columns):
        b = Builder()
        x, w = b.input("x", (3, 1001, 4096), "bfloat16"), b.input("w", (4096, columns), "bfloat16")
        graph = b.finish({"y": x @ w})
        cost = CostModel(H100, devices=2)
        space = Space(FactoredGraph.of(graph), (2,), cost)
        (node,), (choices,) = graph.nodes, space.choices[:1]
        prices = {
            each.outputs[0].largest_shape({}): cost.sharded(node, each, {}) for each in choices
        }
        return prices[3, 1001, columns // 2] / min(prices.values())

    assert price_of_splitting_columns(4112) < 1.1 and price_of_splitting_columns(4104) > 3


def test_small_messages_get_less_of_a_link_and_hosts_share_their_ports():
    cluster = preset("h100", hosts=4)

    def rate(size, group):
        return size / collective_seconds(cluster, "AllGather", group, size / group.members, size, 0)

    host = Group(8, 1)
    assert rate(2**21, host) < rate(2**25, host) / 2 < rate(2**29, host) / 2 < 450e9 / 2
    ratio = rate(2**32, Group(32, 4)) / rate(2**32, Group(4, 4))
    assert ratio == pytest.approx(328 / 53.7, rel=0.1)  # as Meta publishes it for H100s


def llama_job(width, sequence, recompute="none"):
    model = llama(1, sequence, width, 4, 2, 4 * width, 2, 1024)
    model = replace(model, sizes={"batch": 1, "sequence": sequence})
    rewrites = Rewrites(("fuse-attention",), recompute=recompute, backend="torch")
    step = StepVariants(model, Training("causal-lm", optimizer="adamw"), "bfloat16")
    space = Space(FactoredGraph.of(step.graph(rewrites.variant)), (1,), CostModel(H100))
    plan = space.complete(Request(rewrites=space.recomputing_all(rewrites)))
    return compile_plan(plan, "cuda").job


@pytest.fixture(scope="module")
def job():
    return llama_job(512, 8192, "none")


def seconds(job, software):
    cost = CostModel(replace(H100, software=software))
    return sum(cost.predict(cost.node_costs(job)))


def test_fused_kernels_save_time_and_activations(job):
    plain, fused = (replace(each, launch_cost=0) for each in (Software(), FUSED))
    assert 0.6 < seconds(job, fused) / seconds(job, plain) < 0.95
    held = [
        footprints(job, 0, replace(H100, software=each))[0].at_peak[Use.ACTIVATIONS]
        for each in (plain, fused)
    ]
    assert held[0] - held[1] == pytest.approx(2 * 8192 * 2048 * 2, rel=0.3)  # each layer's SiLU


def test_the_host_matters_only_if_it_is_slower_than_the_device(job):
    free, quick, slow, slower = (seconds(job, Software(launch_cost=s)) for s in (0, 1e-6, 1, 2))
    assert quick == pytest.approx(free, rel=0.01)
    assert slower == pytest.approx(2 * slow, rel=0.01) and 100 < slow < len(job.program.graph.nodes)


def test_the_host_is_slower_in_recomputed_layers(job):
    """Each forward kernel is launched twice, and takes the host twice as long each time."""
    slow = Software(launch_cost=1)
    recomputing = llama_job(512, 8192, "layers")
    again = sum(n.origin.phase == Phase.RECOMPUTE for n in recomputing.program.graph.nodes)
    assert again < seconds(recomputing, slow) - seconds(job, slow) < 3 * again


def test_narrow_gradients_halve_the_bytes_of_their_reductions(tmp_path):
    def exposed(narrow):
        text = f'device = "h100"\n[software]\noverlap = false\nnarrow_gradients = {narrow}'
        (cluster := tmp_path / f"{narrow}.toml").write_text(text)
        options = {"train": True, "dtype": "bfloat16", "predict_only": True, "trials": 1}
        options |= {"dims": {"width": 16_384, "hidden": 32_768}, "recipes": ["micro_batch=4"]}
        run = shardtune.search("mlp", 2, cluster=cluster, out=tmp_path / narrow, **options)
        assert ("narrow_gradients" in " ".join(caveats(RunFolder(run.path)))) == (narrow == "true")
        return run.results["predicted_exposed_comm_ms"][0]

    assert exposed("true") == pytest.approx(exposed("false") / 2, rel=0.05)


def test_a_whole_layer_is_recomputed_if_the_software_does_so(job):
    early, whole = (Software(launch_cost=0, recomputes_whole_layers=on) for on in (False, True))
    assert seconds(job, whole) == seconds(job, early)
    recomputing = llama_job(512, 8192, "layers")
    last_products = 2 * 2 * 8192 * 2048 * 512 / product_rate(8192, 2048, 512)
    extra = seconds(recomputing, whole) - seconds(recomputing, early)
    assert last_products < extra < 2 * last_products


@pytest.mark.parametrize(
    ("software", "each"),
    [(Software(), 16), (Software(static_buffers=True, plain_modules=True), 20)],
)
def test_the_bytes_of_a_parameter_at_the_end_of_the_backward_pass(software, each):
    """12 for the master copy and AdamW, and 4 for the gradient. Another framework may still hold
    the rounded weight and the rounded gradient."""
    job = llama_job(4096, 16)
    graph = job.program.graph
    parameters = sum(graph.weights[name].value.size for name in graph.gradients)
    peak = footprints(job, 0, replace(H100, software=software))[0].peak
    assert peak / parameters == pytest.approx(each, rel=0.015)


def test_with_no_switch_on_a_gpu_holds_what_the_job_does_on_a_cpu(job):
    assert footprints(job, 0, H100)[0].peak == footprints(job)[0].peak + CUBLAS_BYTES


@pytest.mark.parametrize(("hosts", "joined"), [(2, 8), (18, 72), (32, 64), (36, 72), (19, 72)])
def test_a_job_takes_equal_parts_of_nvlink_domains(hosts, joined):
    assert preset("gb200", hosts).devices_per_domain == joined


def test_nvlink_joins_the_hosts_of_a_gb200():
    racked = preset("gb200", 4)
    links = [CostModel(h, devices=16).stage_link((16,)) for h in (racked, preset("b200", 4, 4))]
    assert links[0] == racked.within_host and links[1] == racked.between_hosts


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_stays_under_its_peak_and_says_what_it_rests_on(name):
    gpu = (hardware := preset(name)).gpu
    assert 0.4 < hardware.flops / gpu.peak_flops < 0.8 and gpu.attention_flops < hardware.flops
    assert gpu.time_error or evidence_for(name)
