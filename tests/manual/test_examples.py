"""Follows each page of the manual in an empty folder. `blocks.py` says how a block is run."""

import re
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests.manual.blocks import PAGES, blocks, follow
from tests.manual.launchers import MODEL, make_stand_in, on_shared_ranks, under_torchrun
from tests.support.plugins import forget_plugins

pytestmark = pytest.mark.usefixtures("on_threads")

TRAINER, OWN_LOOP, FSDP2, PLANNING = (
    f"docs/how-to/{name}.md" for name in ("trainer", "own-loop", "from-fsdp2", "plan-a-cluster")
)
SLOW = {"docs/reference/gpus.md"}
OTHERS = [
    pytest.param(page, marks=[pytest.mark.slow] if page in SLOW else [])
    for page in PAGES
    if page not in (TRAINER, OWN_LOOP, FSDP2, PLANNING)
    and not all(block.is_listed for block in blocks(page))
]
LAUNCHERS = ["shared ranks", pytest.param("torchrun", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    forget_plugins()


@pytest.fixture
def torchrun(request):
    make_stand_in()
    if request.param == "shared ranks":
        return partial(on_shared_ranks, request.getfixturevalue("ranks"))
    return partial(under_torchrun, on_simulated_gpus=request.param == "simulated GPUs")


def weights_in(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.mark.parametrize("page", OTHERS)
def test_the_examples_run(page):
    follow(page)


@pytest.mark.parametrize("torchrun", LAUNCHERS, indirect=True)
def test_the_trainer_writes_an_adapter_that_peft_loads(torchrun):
    follow(TRAINER, torchrun)
    model = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    learned = [x for name, x in model.named_parameters() if "lora_B" in name]
    assert learned and all(torch.count_nonzero(x) for x in learned)


@pytest.mark.parametrize(
    "torchrun", [*LAUNCHERS, pytest.param("simulated GPUs", marks=pytest.mark.slow)], indirect=True
)
def test_the_own_loop_trains_a_model_that_transformers_loads(torchrun):
    [printed] = follow(OWN_LOOP, torchrun)
    assert re.findall(r"epoch (\d)", printed) == ["0", "0", "1", "1"]
    before, after = weights_in(MODEL), weights_in("tuned")
    for name, old in before.items():  # Four steps of AdamW move a weight by up to its rate each.
        assert 0 < (after[name] - old).abs().max() < 5 * 5e-5, name


@pytest.mark.slow
@pytest.mark.parametrize("torchrun", ["shared ranks"], indirect=True)
def test_the_own_loop_continues_on_another_number_of_ranks(torchrun):
    follow(OWN_LOOP, torchrun)
    script = Path("train.py")
    script.write_text(script.read_text().replace("range(done, 2)", "range(done, 3)"))
    assert re.findall(r"epoch (\d)", torchrun(4, "train.py")) == ["2"]


@pytest.mark.slow
@pytest.mark.parametrize("torchrun", ["torchrun"], indirect=True)
def test_fsdp_and_the_chosen_plan_give_the_same_losses(torchrun):
    fsdp, chosen = (re.findall(r"loss (\S+)", each) for each in follow(FSDP2, torchrun))
    assert len(fsdp) == 4
    assert list(map(float, chosen)) == pytest.approx(list(map(float, fsdp)), abs=2e-4)


@pytest.mark.slow
def test_planning_ends_with_a_command_to_launch():
    make_stand_in()
    assert "torchrun" in follow(PLANNING)[-1]
    assert Path("runs/8b/plan.html").exists()
