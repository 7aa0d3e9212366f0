"""`shardtune plan`."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

import shardtune
from tests.support.cli import invoke, refusal

SIZES = {"batch": 4, "sequence": 16, "width": 256, "hidden": 256, "vocab": 256, "layers": 2}
OPTIONS = {"dims": SIZES, "tokens": "2B", "for_": "megatron", "stages": 1, "micro_batches": 1}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    file = folder / "<script>$x$.toml"
    file.write_text('device = "l4"\nhosts = 1\ndevices_per_host = 2\n')
    recipes = ["tp=2,recompute=layers", "dp=3"]
    options = {"price": {"l4": 0.5}, "recipes": recipes, "out": folder / "out"}
    return shardtune.plan("llama", [file], **OPTIONS, **options)


def test_days_and_cost_follow_from_the_step_of_the_stored_run(table):
    best = table.iloc[0]
    assert shardtune.load(best["run"]).best.predicted_ms == best["predicted_ms"]
    seconds = 2e9 / (4 * 16) * best["predicted_ms"] / 1e3
    assert best["days"] == pytest.approx(seconds / 86400)
    assert best["cost"] == pytest.approx(seconds / 3600 * 2 * 0.5)
    assert best["tokens_per_s_per_device"] == pytest.approx(2e9 / seconds / 2)
    weights = 2 * (2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 256) + 256 * 256
    flops = 6 * weights * best["tokens_per_s_per_device"]
    assert best["mfu"] == pytest.approx(flops / 121e12, rel=0.05)


def test_each_recipe_gets_a_row_with_its_reason(table):
    assert list(table["given"]) == [False, True, True] and list(table["fits"]) == [
        True,
        True,
        False,
    ]
    assert "more than the best plan: it loses" in table["note"][1]
    assert "take 3 devices, but there are 2" in table["note"][2]
    assert shardtune.load(table["run"][1]).results["recipe"][0] == table["recipe"][1]


def test_the_page_has_both_charts_and_keeps_names_as_text(table):
    tags, page = [], Path(table.attrs["page"]).read_text()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(page)
    assert tags.count("svg") == 2 and "script" not in tags
    assert "&lt;script&gt;$x$.toml</text>" in page and "worked out from a data sheet" in page


@pytest.mark.slow
def test_a_preset_alone_gives_the_fewest_that_fit_and_is_not_planned_twice(tmp_path, monkeypatch):
    options = OPTIONS | {"memory_limit": "76MiB", "recompute": "none", "out": tmp_path}
    first = shardtune.plan("llama", "h100", **options)
    assert list(first["cluster"]) == ["h100:1x2", "h100:1x4", "h100:1x8"] and first["fits"][0]
    alone = shardtune.plan("llama", "h100:1x1", **options)
    assert (
        not alone["fits"][0] and "Nothing fits" in alone["note"][0] and alone["days"].isna().all()
    )
    monkeypatch.setattr("shardtune.sizing.runs.writing", None)
    assert shardtune.plan("llama", "h100", **options).equals(first)


def test_lora_trains_adapters_and_a_second_question_imports_nothing(tmp_path, monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    asked = f"hf:{tmp_path}", "--lora", 2, "--for", "accelerate", "--out", tmp_path / "out"
    assert "LoRA of rank 2" in invoke("plan", *asked, "--cluster", "l4:1x1").stdout
    monkeypatch.setattr("shardtune.sizing.remembered.open_model", None)
    invoke("plan", *asked, "--cluster", "a10g:1x1")
    [folder] = (tmp_path / "out").glob("a10g*")
    trained = json.loads((folder / "best.plan.json").read_text())["graph"]["probes"]
    assert len(trained) == 14 and all(".lora_" in name for name in trained)


def test_lora_on_a_built_in_model(tmp_path):
    options = "--devices", 1, "--train", "--predict-only", "--trials", 1, "--out", tmp_path
    printed = invoke("search", "mlp", "--lora", 4, *options).stdout
    assert f"8 weights, {4 * 4 * (512 + 2048):,} parameters" in printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a --cluster"),
        (["--cluster", "h900"], "neither a file nor a preset"),
        (["--cluster", "h100", "--tokens", "many"], "--tokens must be a count"),
        (["--cluster", "h100", "--price", "2"], "needs --tokens"),
        (["--cluster", "h100", "--tokens", "1T", "--price", "b200=2"], "names 'b200'"),
        (["--cluster", "h100", "--tokens", "1T", "--price", "-1"], "a number above 0"),
        (["--cluster", "h100", "--tokens", "1T"], "takes no tokens"),
    ],
)
def test_bad_questions(arguments, cause, tmp_path):
    result = invoke("plan", "mlp", *arguments, "--out", tmp_path, status=2)
    assert cause in result.stderr and not list(tmp_path.iterdir())


def test_lora_is_refused_where_it_cannot_be_added(tmp_path):
    assert "--lora is for built-in" in refusal("plan", "m.onnx", "--cluster", "l4", "--lora", 2)
