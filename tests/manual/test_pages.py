"""The manual is short, its links lead somewhere, and its lists are the code's."""

import re
import subprocess

import pytest

from opgraph.frontends.builtin import BUILT_IN
from opgraph.frontends.onnx.importer import CONVERTERS
from opgraph.frontends.onnx.support import NEWEST_OPSET, OLDEST_OPSET
from passes.compile import PROGRAM_PASSES
from passes.variants import GRAPH_PASSES
from shardtune.cli import cli
from strategy.cost.presets import PRESETS
from tests.manual.blocks import NOT_RUN, PAGES, ROOT, RUN_ELSEWHERE, blocks, prose, text_of

MOST_WORDS = 20_000
PACKAGES = ("opgraph", "passes", "runtime", "shardtune", "strategy")


def test_the_manual_is_short():
    files = [ROOT / "README.md", *(each for each in ROOT.glob("docs/**/*") if each.is_file())]
    assert sum(len(each.read_bytes().split()) for each in files) <= MOST_WORDS


def links(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!\w+:)(.*?)\)", re.sub("`.*?`", "", prose(page))):
        path, _, anchor = link.partition("#")
        yield ((ROOT / page).parent / path if path else ROOT / page).resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


def test_the_index_has_every_page():
    listed = {target for target, _ in links("docs/README.md")}
    assert {(ROOT / page).resolve() for page in PAGES if page != "docs/README.md"} <= listed


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_are_named_exist(page):
    folders = "|".join((*PACKAGES, "examples", "experiments", "tests"))
    for path in re.findall(rf"`((?:{folders})/(?:\w+/)*(?:\w+\.py)?)`", prose(page)):
        assert (ROOT / path).exists(), path


def test_the_benchmarks_that_are_named_exist():
    names = re.findall(r"`([\w/]+\.py)`", prose("docs/reference/performance.md"))
    assert names and not [x for x in names if not (ROOT / "experiments/benchmarks" / x).exists()]


def test_the_pages_that_the_code_names_exist():
    folders = (*PACKAGES, "examples", "experiments", "tests", "pyproject.toml", "Makefile")
    command = ["grep", "-rhoIE", r"docs/[a-z0-9/-]+\.md", *folders]
    named = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert not [page for page in set(named.split()) if not (ROOT / page).exists()]


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_run_or_listed(page):
    """`test_examples.py` fails on a block that it cannot run. These are the ways past it."""
    found = blocks(page)
    assert 2 * len(found) == text_of(page).count("```")
    for place, block in enumerate(found):
        if block.file:
            assert any(block.file in later.text for later in found[place + 1 :]), block.file
        for start, where in RUN_ELSEWHERE.items():
            if block.text.startswith(start):
                assert (block.text if where in PAGES else page) in text_of(where)


def test_no_listed_block_is_gone():
    texts = [block.text for page in PAGES for block in blocks(page)]
    for start in (*NOT_RUN, *RUN_ELSEWHERE):
        assert sum(text.startswith(start) for text in texts) == 1, start


def test_the_map_has_every_folder():
    found = (each for package in PACKAGES for each in ROOT.glob(f"{package}/**/__init__.py"))
    page = prose("docs/internals/architecture.md")
    assert not [each for each in found if f"`{each.parent.relative_to(ROOT)}/`" not in page]


def test_every_option_is_mentioned():
    flags = {flag for each in cli.commands.values() for p in each.params for flag in p.opts}
    mentioned = set(re.findall(r"--[\w-]+", " ".join(map(text_of, PAGES))))
    assert not {flag for flag in flags if flag.startswith("--")} - mentioned


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("reference/commands", cli.commands),
        ("reference/models", BUILT_IN),
        ("reference/hardware", PRESETS),
        ("reference/plans", [x.name for x in (*GRAPH_PASSES, *PROGRAM_PASSES) if x.optional]),
        ("internals/passes", [x.name for x in (*GRAPH_PASSES, *PROGRAM_PASSES)]),
    ],
    ids=["commands", "models", "presets", "optional passes", "passes"],
)
def test_a_list_is_complete(page, names):
    assert not [name for name in names if f"`{name}`" not in prose(f"docs/{page}.md")]


def test_the_onnx_operators_and_opsets_are_the_importers():
    page = prose("docs/reference/onnx.md")
    standard, microsoft = (x for x in page.split("\n\n") if re.fullmatch(r"(\w+,\s)+\w+\.", x))
    listed = re.findall(r"\w+", standard)
    listed += [f"com.microsoft.{name}" for name in re.findall(r"\w+", microsoft)]
    assert sorted(listed) == sorted(CONVERTERS)
    assert f"Opsets {OLDEST_OPSET} to {NEWEST_OPSET}" in page
