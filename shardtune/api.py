"""`search`: checks the options, and puts the parts of a search together."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import platform
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from opgraph.errors import OptionError
from opgraph.serialize import Json
from opgraph.training.step import Training
from opgraph.training.weight_sharing import sharing_warnings
from passes.compile import expanded, optional_passes
from passes.program.user_pass import ADDED_PASSES
from runtime.group import DeviceGroup
from shardtune.common.files import PathLike, read_arrays, user_path
from shardtune.executing import devices as device_groups
from shardtune.export import expressible
from shardtune.options.cluster_file import read_cluster
from shardtune.options.settings import Settings, memory_bytes, names, positive, whole
from shardtune.planning.planner import Bounds, Planner
from shardtune.planning.predict import assess
from shardtune.planning.study import Study
from shardtune.present.progress import progress_display
from shardtune.present.report import write_report
from shardtune.run import Run
from shardtune.searching.calibration import calibrate_cached
from shardtune.searching.check import Checker
from shardtune.searching.loop import Loop
from shardtune.store.reader import FORMAT, RunFolder
from shardtune.store.writer import RunWriter, check_outlives_job, writing
from shardtune.version import VERSION
from shardtune.workload.model_kinds import Model, ModelSpec, open_model
from shardtune.workload.workload import Workload, make_workload
from strategy.cost.hardware import Hardware
from strategy.cost.model import CostModel
from strategy.space.pins import contested, parse_strategy

logger = logging.getLogger(__name__)


def search(
    model: ModelSpec,
    devices: int | None = None,
    *,
    out: PathLike | None = None,
    inputs: PathLike | Mapping[str, ArrayLike] | None = None,
    dims: Mapping[str, int] | None = None,
    dynamic: Collection[str] = (),
    trials: int = 20,
    timeout: float | None = None,
    seed: int = 0,
    sampler: str = "tpe",
    parallel: int = 1,
    train: bool = False,
    loss: str | None = None,
    loss_output: str | None = None,
    optimizer: str | None = None,
    lr: float | None = None,
    freeze: Collection[str] = (),
    memory_limit: str | int | None = None,
    pins: Mapping[str, str | Sequence[Sequence[int]]] | None = None,
    for_: str | None = None,
    with_passes: Collection[str] = (),
    without_passes: Collection[str] = (),
    device_profile: str = "cpu",
    address: str | None = None,
    transport: str = "auto",
    cluster: PathLike | None = None,
    predict_only: bool = False,
    dtype: str = "float32",
    progress: bool = False,
) -> Run:
    """Search for the fastest plan of `model` on `devices` devices, or continue that search.

    The options are those of `shardtune search`, which docs/cli.md describes. Bad input raises a
    subclass of `shardtune.Error`, before Ray starts.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else positive("--timeout", timeout))
    check_outlives_job(out)
    trials, parallel = whole("--trials", trials), whole("--parallel", parallel)
    dims = {name: whole(f"--dim {name}", size, 0) for name, size in (dims or {}).items()}
    hardware = None if cluster is None else read_cluster(user_path(cluster))
    if devices is None and not hardware:
        raise OptionError("say how many devices there are, with --devices.")
    count = hardware.devices if hardware and devices is None else whole("--devices", devices)
    if not predict_only:
        device_groups.check_device_count(count * parallel, address)
    source = open_model(model, dims)
    given = {"loss": loss, "loss_output": loss_output, "optimizer": optimizer, "lr": lr}
    settings = Settings(
        devices=count,
        dims=dims,
        dynamic=names(dynamic),
        sampler=sampler,
        seed=whole("--seed", seed, least=0),
        training=_training(train, source, given | {"freeze": names(freeze) or None}),
        memory_limit=None if memory_limit is None else memory_bytes(memory_limit),
        pins={pattern: parse_strategy(strategy) for pattern, strategy in (pins or {}).items()},
        target=for_,
        with_passes=names(with_passes),
        without_passes=names(without_passes),
        device_profile=device_profile,
        transport=transport,
        cluster=hardware,
        predict_only=bool(predict_only),
        dtype=dtype,
    )
    if inputs is not None and not isinstance(inputs, Mapping):
        inputs = read_arrays(user_path(inputs))
    workload = make_workload(source, settings, inputs)
    description = _describe(source, settings, workload)
    if out is None:
        digest = hashlib.sha256(json.dumps(description["identity"], sort_keys=True).encode())
        out = Path("runs", f"{source.name}-{digest.hexdigest()[:8]}")
    if settings.pins:  # a bad pin is reported before Ray starts
        _planner(workload, settings, hardware or Hardware(devices_per_host=count), 0)
    if "shard-optimizer" in settings.with_passes and not train:
        logger.warning("shard-optimizer has nothing to act on without --train.")
    checker = None if predict_only else Checker(workload)
    if checker and train:
        for warning in sharing_warnings(workload.imported, workload.step.probes):
            logger.warning(warning)
    with writing(out, description) as writer, ExitStack() as stack:
        if len(writer.records) >= trials and writer.is_settled:
            writer.begin()
        else:
            on_trial = stack.enter_context(progress_display(writer.records, trials, progress))
            groups = [
                stack.enter_context(
                    device_groups.start_group(count, address, transport, lane, parallel)
                )
                for lane in range(0 if predict_only else parallel)
            ]
            planner = _begin(writer, workload, settings, groups)
            study = Study(planner, sampler, settings.seed, writer.records)
            Loop(workload, planner, study, writer, groups, checker, on_trial).run(trials, deadline)
        stack.close()  # the devices are not needed for the report
        write_report(RunFolder(writer.path, writer.name))
    return Run(out, model=source.reference or model, address=address)


def _training(train: bool, model: Model, given: Mapping[str, Any]) -> Training | None:
    chosen = {name: value for name, value in given.items() if value is not None}
    if not train:
        for name in chosen:
            raise OptionError(f"--{name.replace('_', '-')} is for training, so it needs --train.")
        return None
    training = Training(**{"loss": model.loss, **chosen})
    return replace(training, lr=positive("--lr", training.lr))


def _describe(model: Model, settings: Settings, workload: Workload) -> Json:
    identity = {**asdict(settings), "dims": dict(workload.sizes)}
    if order := contested(workload.step, settings.pins):
        identity["pin_order"] = order
    if ADDED_PASSES:
        identity["added_passes"] = list(ADDED_PASSES)
    return {
        "format": FORMAT,
        "model": {"name": model.name, "path": model.reference, "sizes": dict(model.sizes)},
        "identity": {"model": model.digest(), "inputs": workload.inputs_digest, **identity},
        "versions": {
            "python": platform.python_version(),
            "shardtune": VERSION,
            **{name: version(name) for name in ("numpy", "onnx", "optuna", "ray")},
        },
    }


def _begin(
    writer: RunWriter, workload: Workload, settings: Settings, groups: Sequence[DeviceGroup]
) -> Planner:
    """Find out what the hardware can do, and note it in the run."""
    if groups:
        pool = groups[0].pool
        hardware = settings.cluster or calibrate_cached(groups[0], settings.transport)
        facts = {"processor": pool.processor, "threads_per_device": pool.threads}
    else:
        hardware, facts = settings.cluster or Hardware(devices_per_host=settings.devices), {}
    writer.begin(hardware=facts | asdict(hardware))
    return _planner(workload, settings, hardware, groups[0].pool.link_bytes if groups else 0)


def _planner(
    workload: Workload, settings: Settings, hardware: Hardware, link_bytes: int
) -> Planner:
    passes: dict[str, bool | None] = {
        name: True
        if name in settings.with_passes
        else False
        if name in settings.without_passes
        else None
        for name in optional_passes()
    }
    if not settings.training:
        passes["shard-optimizer"] = False
    if not any(node.op.expansion for node in workload.step.nodes):
        passes["expand"] = False
    limit = settings.memory_limit or (hardware.memory if settings.predict_only else None)
    accepts = expressible(settings.target) if settings.target else None
    bounds = Bounds(
        settings.devices, passes, settings.pins, limit, settings.device_profile, accepts
    )
    width = 0.5 if settings.dtype == "bfloat16" else 1.0
    cost = CostModel(hardware, width, settings.device_profile)
    judge = partial(assess, cost=cost, link_bytes=link_bytes)
    return Planner(workload.step, partial(expanded, workload.step), bounds, cost, judge)
