"""`search`: puts the parts of a search together. Its options are checked in `options`."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict

from numpy.typing import ArrayLike

from opgraph.training.weight_sharing import sharing_warnings
from runtime.group import DeviceGroup
from shardtune.common.files import PathLike, read_arrays, user_path
from shardtune.executing import devices as device_groups
from shardtune.export import expressible
from shardtune.options.settings import Settings, read_settings
from shardtune.options.values import positive, whole
from shardtune.planning.planner import Planner
from shardtune.planning.setup import make_planner
from shardtune.planning.study import Study
from shardtune.present.progress import progress_display
from shardtune.present.report import write_report
from shardtune.run import Run
from shardtune.searching.calibration import calibrate_cached
from shardtune.searching.check import Checker
from shardtune.searching.loop import Loop
from shardtune.store.identity import default_folder, describe
from shardtune.store.reader import RunFolder
from shardtune.store.writer import RunWriter, check_outlives_job, writing
from shardtune.workload.model_kinds import ModelSpec, open_model
from shardtune.workload.workload import Workload, make_workload
from strategy.cost.hardware import Hardware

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
    keywords = dict(locals())
    deadline = time.monotonic() + (math.inf if timeout is None else positive("--timeout", timeout))
    check_outlives_job(out)
    trials, parallel = whole("--trials", trials), whole("--parallel", parallel)
    settings = read_settings(keywords)
    count = settings.devices
    if not predict_only:
        device_groups.check_device_count(count * parallel, address)
    source = open_model(model, settings.dims)
    settings = settings.with_default_loss(source.loss)
    if inputs is not None and not isinstance(inputs, Mapping):
        inputs = read_arrays(user_path(inputs))
    source, inputs = source.called_with(inputs, settings.training)
    workload = make_workload(source, settings, inputs)
    description = describe(source, settings, workload)
    out = default_folder(description) if out is None else out
    if settings.pins:  # a bad pin is reported before Ray starts
        _planner(workload, settings, settings.cluster or Hardware(devices_per_host=count), 0)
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
                    device_groups.start_group(count, address, settings.transport, index, parallel)
                )
                for index in range(0 if predict_only else parallel)
            ]
            planner = _begin(writer, workload, settings, groups)
            study = Study(planner, settings.sampler, settings.seed, writer.records)
            Loop(workload, planner, study, writer, groups, checker, on_trial).run(trials, deadline)
        stack.close()  # the devices are not needed for the report
        write_report(RunFolder(writer.path, writer.name))
    return Run(out, model=source.reference or model, address=address)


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
    accepts = expressible(settings.target) if settings.target else None
    return make_planner(workload, settings, hardware, link_bytes, accepts)
