"""Runs the examples of the README and the manual, a page at a time, in an empty folder.

- A `python` block is run, with the names that the page's earlier blocks left. One that starts with
  a comment like `# plugin.py` is saved under that name instead. One that imports a framework
  that shardtune does not depend on is only compiled.
- In a `console` block, each `$ shardtune ...` must succeed and print what is shown, where `...`
  stands for anything. Output that mentions `ms` holds times, and is not compared.
- A `pycon` block is a doctest, with those same names.
- An `sh` block is not run.
"""

import doctest
import re
import shlex
from pathlib import Path

import pytest

from shardtune.cli import cli
from tests.support.cli import invoke
from tests.support.plugins import forget_plugins

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGES = ("opgraph", "passes", "runtime", "shardtune", "strategy")
FRAMEWORKS = "accelerate|jax|lightning|mindspore|torch|transformers|trl"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(page):
    blocks = FENCED.findall(page.read_text(encoding="utf-8"))
    return [(kind, text) for kind, text in blocks if kind in ("python", "pycon", "console")]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def run_python(text, names):
    code = compile(text, "<example>", "exec")
    if file := re.match(r"# (\w+\.py)\n", text):
        Path(file[1]).write_text(text, encoding="utf-8")
    elif not re.search(rf"^(import|from) ({FRAMEWORKS})\b", text, re.MULTILINE):
        exec(code, names)


def run_doctest(text, names):
    test = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(test, clear_globs=False).failed
    names.update(test.globs)


def run_console(text):
    for session in re.split(r"^\$ ", text.replace("\\\n", " "), flags=re.MULTILINE)[1:]:
        command, _, shown = session.partition("\n")
        arguments = re.fullmatch(r"(?:\S*python -m |\S*/)?shardtune (.*)", command)
        assert arguments, f"only shardtune is run here, so `{command}` belongs in an sh block"
        printed = invoke(*shlex.split(arguments[1], comments=True)).stdout
        if shown.strip() and not re.search(r"\bms\b", shown):
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(shown, printed, flags), printed


@pytest.mark.report
@pytest.mark.usefixtures("on_threads")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    request.addfinalizer(forget_plugins)
    monkeypatch.chdir(tmp_path)
    for folder in ("examples", "experiments", "tests"):
        Path(folder).symlink_to(ROOT / folder)
    names = {}
    for kind, text in examples(page):
        if kind == "python":
            run_python(text, names)
        elif kind == "pycon":
            run_doctest(text, names)
        else:
            run_console(text)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!\w+:)(.*?)\)", re.sub("`.*?`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_are_named_exist(page):
    folders = "|".join((*PACKAGES, "examples", "experiments", "tests"))
    for path in re.findall(rf"`((?:{folders})/(?:\w+/)*(?:\w+\.py)?)`", prose(page)):
        assert (ROOT / path).exists(), path


def test_the_map_has_every_folder():
    found = (each for package in PACKAGES for each in ROOT.glob(f"{package}/**/__init__.py"))
    page = prose(ROOT / "docs" / "architecture.md")
    assert not [each for each in found if f"`{each.parent.relative_to(ROOT)}/`" not in page]


def test_every_option_is_described():
    flags = {flag for each in cli.commands.values() for p in each.params for flag in p.opts}
    described = set(re.findall(r"--[\w-]+", prose(ROOT / "docs" / "cli.md")))
    assert not {flag for flag in flags if flag.startswith("--")} - described
