"""The pages of the manual, their code blocks, and what it means to run one.

- A block that starts with a comment like `# train.py` is saved under that name. A later command of
  its page must use the file.
- Any other `python` block is run, with the names that the page's earlier blocks left.
- A `pycon` block is a doctest, with those same names.
- Each command of an `sh` block must succeed. In a `console` block, each `$ command` must also print
  what is shown, where `...` stands for anything.
"""

import doctest
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from tests.support.cli import invoke

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(x.relative_to(ROOT)) for x in ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

NOT_RUN = {
    "make search": "It installs, and then runs these very tests.",
    "pip install": "It needs the network, and its path and host are placeholders.",
    "export RAY_AUTH_MODE": "It needs several hosts, and would listen on every interface.",
}
"""By how a block starts, why no test runs it."""
RUN_ELSEWHERE = {
    "shardtune.parallelize(trainer)": "docs/how-to/trainer.md",
    "ray job submit": "tests/cluster/test_job.py",
    "import jax": "tests/slow/test_apply_export.py",
    "from torch.distributed.device_mesh": "tests/slow/test_apply_export.py",
}
"""By how a block starts, the test that runs it, or the page from whose script it is taken."""


class Block(NamedTuple):
    kind: str
    text: str

    @property
    def file(self):
        named = re.match(r"# (\w+\.\w+)\n", self.text)
        return named and named[1]

    @property
    def is_listed(self):
        return self.text.startswith((*NOT_RUN, *RUN_ELSEWHERE))

    def commands(self):
        """Each command's words, with the output that is shown for it."""
        text = self.text.replace("\\\n", " ")
        is_console = self.kind == "console"
        sessions = re.split(r"^\$ ", text, flags=re.M)[1:] if is_console else text.splitlines()
        parts = (session.partition("\n") for session in sessions)
        return [(shlex.split(command, comments=True), shown) for command, _, shown in parts]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return FENCED.sub("", text_of(page))


def blocks(page):
    return [Block(*found) for found in FENCED.findall(text_of(page))]


def follow(page, torchrun=None):
    """Do in the current folder what the page says. `torchrun(ranks, script, *arguments)` launches a
    script and gives its output. Returns the output of each command."""
    names, printed = {}, []
    for block in blocks(page):
        if block.is_listed:
            continue
        if block.file:
            Path(block.file).write_text(block.text, encoding="utf-8")
        elif block.kind == "python":
            exec(compile(block.text, page, "exec"), names)
        elif block.kind == "pycon":
            _run_doctest(block.text, names)
        else:
            assert block.kind in ("sh", "console"), f"a {block.kind!r} block cannot be run"
            for words, shown in block.commands():
                printed.append(_run_command(words, torchrun))
                _compare(shown, printed[-1])
    return printed


def _run_doctest(text, names):
    test = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(test, clear_globs=False).failed
    names.update(test.globs)


def _run_command(words, torchrun):
    match words:
        case ["shardtune", *arguments]:
            return invoke(*arguments).stdout
        case ["torchrun", "--nproc-per-node", ranks, *program]:
            return torchrun(int(ranks), *program)
    raise AssertionError(f"`{shlex.join(words)}` cannot be run, and is not listed with a reason")


def _compare(shown, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert not shown.strip() or doctest.OutputChecker().check_output(shown, printed, flags), printed
