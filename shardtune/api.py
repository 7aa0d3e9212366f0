"""`search`: puts the parts of a search together. Its options are checked in `options`."""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from opgraph.deadline import TimeIsUp, time_limit
from opgraph.errors import Error, OptionError, OutOfTimeError
from opgraph.serialize import Json, graph_to_json
from runtime.group import Backend, DeviceGroup
from shardtune.common.files import PathLike, read_arrays, user_path
from shardtune.common.generators import keeping_generators
from shardtune.common.memory import explaining_memory_errors
from shardtune.common.watchdog import call_off_watchdog
from shardtune.export import expressible
from shardtune.models.memory_needs import check_machine_can_hold, unsharded_bytes
from shardtune.models.model_kinds import Model, ModelSpec, open_model
from shardtune.models.workload import Workload, make_workload
from shardtune.options.listing import given_values, read_options, taking
from shardtune.options.search import GRACE_SECONDS, MEASURED_TRIALS, MOST_TRIALS, SearchOptions
from shardtune.options.settings import Settings
from shardtune.planner.planner import Planner
from shardtune.planner.recipes import check_recipes
from shardtune.planner.samplers import ON_AT_FIRST
from shardtune.planner.setup import default_limit, make_planner
from shardtune.planner.study import Study
from shardtune.report.html import REPORT, TRACE, write_report
from shardtune.report.progress import search_display
from shardtune.run import Run
from shardtune.storage.location import check_outlives_job
from shardtune.storage.runs.continuing import default_runs, settings_for
from shardtune.storage.runs.identity import default_folder, describe, differences
from shardtune.storage.runs.trials import WHOLE_MODEL
from shardtune.storage.runs.writer import RunWriter, writing
from shardtune.training import devices as device_groups
from shardtune.training.reimporting import continuing
from shardtune.trials.calibration import calibrate_cached
from shardtune.trials.check import Checker
from shardtune.trials.loop import Loop
from strategy.cost.hardware import Hardware

_READING_SECONDS, _REPORT_SECONDS = 0.3 * GRACE_SECONDS, 0.6 * GRACE_SECONDS
"""How long after the timeout reading the model, and writing the report, may still go on."""
_SLOW_IMPORTS = ("alembic.migration", "alembic.ddl.sqlite", "scipy.special")
"""Optuna's storage needs the first two, and the intervals of timings the last."""

logger = logging.getLogger(__name__)


@taking(SearchOptions)
@explaining_memory_errors()
def search(model: ModelSpec, devices: int | None = None, **keywords: Any) -> Run:
    """Search for the fastest plan of `model` on `devices` devices, or continue that search.

    The options are those of `shardtune search`, which its `--help` describes. One that is None
    counts as not given. Bad input raises a subclass of `shardtune.Error`, before Ray starts.
    """
    start_time = time.monotonic()
    given = given_values(SearchOptions, keywords | {"devices": devices})
    options = read_options(SearchOptions, given)
    # The checked values are kept, since a generator of names can be read only once.
    given = {name: getattr(options, name) for name in given}
    deadline = start_time + (options.timeout or math.inf)
    address, parallel = options.address, options.parallel
    check_outlives_job(options.out)
    settings = settings_for(options.out, given)
    count = _trial_count(options, settings)
    if not settings.predict_only:
        device_groups.check_device_count(settings.devices * parallel, address, _backend(settings))
    with keeping_generators(), ExitStack() as stack:
        with (
            _reading_until(deadline + _READING_SECONDS),
            search_display(0, count, options.progress) as display,
        ):
            display.doing("reading the model")
            opened = open_model(model, settings.dims, settings.predict_only, settings.lora)
            read = partial(read_model, opened, sample_of(options.inputs), given)
            out, (source, settings, workload, description) = _find_run(
                options.out, opened.name, settings, given, read
            )
        checker = None
        with suppress(TimeIsUp), time_limit(deadline):
            source.check(workload.imported, workload.inputs)
            checker = _prepare(stack, workload, settings, address)
        with _reading_until(deadline + _REPORT_SECONDS):
            writer = stack.enter_context(writing(out, description))
            if writer.records:
                continued = continuing(writer.folder(), source, workload, settings)
                if continued is not workload:
                    workload, checker = continued, checker and _checker(stack, continued)
        has_enough = len(writer.records) >= count if count else writer.has_stopped
        if time.monotonic() >= deadline or (has_enough and writer.is_settled):
            writer.begin()
        else:
            with (
                search_display(len(writer.records), count, options.progress) as display,
                ExitStack() as devices_held,
            ):
                start = partial(_start_groups, devices_held, settings, address, parallel)
                if started := _begin(writer, workload, settings, start, deadline):
                    planner, groups = started
                    study = Study(
                        planner, settings.sampler, settings.seed, writer.records, not count
                    )
                    loop = Loop(workload, planner, study, writer, groups, checker, display)
                    loop.run(count, deadline)
        _report(writer, deadline + _REPORT_SECONDS)
        call_off_watchdog()  # All that is left is to store the run, which must not be cut short.
    return Run(out, model=None if source.reference else model, address=address)


def _trial_count(options: SearchOptions, settings: Settings) -> int | None:
    """None for `--trials auto`."""
    if options.trials == "auto" or (options.trials is None and settings.predict_only):
        return None
    if options.trials is None:
        return MEASURED_TRIALS
    if options.trials > MOST_TRIALS and not options.timeout:
        raise OptionError(
            f"--trials is {options.trials}, but the limit is {MOST_TRIALS} without --timeout. "
            "Ask for fewer, or for auto."
        )
    return options.trials


def sample_of(inputs: Any) -> Any:
    return read_arrays(user_path(inputs)) if isinstance(inputs, str | os.PathLike) else inputs


class _Reading(NamedTuple):
    """A model, imported under some settings."""

    source: Model
    settings: Settings
    workload: Workload
    description: Json


def read_model(source: Model, inputs: Any, given: Collection[str], settings: Settings) -> _Reading:
    if not isinstance(inputs, Mapping | None) and not source.takes_positional:
        kind = type(inputs).__name__
        raise OptionError(f"give the inputs as a dict by name, or as a path, not a {kind}.")
    settings = settings.with_default_loss(source.loss)
    source, inputs = source.called_with(inputs, settings.training)
    workload = make_workload(source, settings, inputs)
    return _Reading(source, settings, workload, describe(source, settings, workload, given))


def _find_run(
    out: PathLike | None,
    name: str,
    settings: Settings,
    given: Mapping[str, Any],
    read: Callable[[Settings], _Reading],
) -> tuple[PathLike, _Reading]:
    """Without `out`, the folder is that of a stored run with the same identity, or a new one."""
    if out is not None:
        return out, read(settings)
    reading = None
    for stored, its_settings in default_runs(name, given):
        if its_settings == settings:
            candidate = reading = reading or read(settings)
        else:
            try:
                candidate = read(its_settings)
            except Error:  # Those settings do not suit this model, so the run is of another.
                continue
        if not differences(stored.identity, candidate.description["identity"]):
            return stored.location, candidate
    reading = reading or read(settings)
    return default_folder(reading.description), reading


@contextmanager
def _reading_until(deadline: float) -> Iterator[None]:
    """Until the model is read and the run is opened, running out of time leaves no result."""
    try:
        with time_limit(deadline):
            yield
    except TimeIsUp:
        raise OutOfTimeError(
            "--timeout ran out while the model was read and the run opened, so nothing was tried "
            "and nothing has changed. Give it more time."
        ) from None


def _checker(stack: ExitStack, workload: Workload) -> Checker:
    return stack.enter_context(closing(Checker(workload)))


def _prepare(
    stack: ExitStack, workload: Workload, settings: Settings, address: str | None
) -> Checker | None:
    """Compute the reference, and report what is wrong with the input before Ray starts."""
    if settings.pins or settings.stages or settings.recipes or settings.is_for_recipes:
        hardware = settings.cluster or Hardware(devices_per_host=settings.devices)
        check_recipes(planner_for(workload, settings, hardware, 0))
    if "shard-optimizer" in settings.with_passes and not settings.training:
        logger.warning("shard-optimizer has nothing to act on without --train.")
    if settings.predict_only:
        return None
    if not (device_groups.joins_a_cluster(address) or _backend(settings).has_gpus):
        check_machine_can_hold(workload.step)
    return _checker(stack, workload)


def _backend(settings: Settings) -> Backend:
    return Backend(settings.backend, settings.accelerator)


def _start_groups(
    held: ExitStack, settings: Settings, address: str | None, parallel: int
) -> list[DeviceGroup]:
    start = partial(device_groups.start_group, settings.devices, address, settings.transport)
    count, backend = 0 if settings.predict_only else parallel, _backend(settings)
    return [held.enter_context(start(index, parallel, backend)) for index in range(count)]


def _begin(
    writer: RunWriter,
    workload: Workload,
    settings: Settings,
    start_groups: Callable[[], list[DeviceGroup]],
    deadline: float,
) -> tuple[Planner, list[DeviceGroup]] | None:
    """Start the devices, find out what they can do, and note it in the run. None if time is up."""
    try:
        with time_limit(deadline):
            # An import does not check the deadline, so the report's slow one comes early.
            import_module("shardtune.report.html.page")
            with _planning_ahead(workload, settings, deadline):
                groups = start_groups()
            hardware, facts = _hardware(settings, groups)
            link_bytes = groups[0].pool.link_bytes if groups else 0
            limit = (
                _default_limit(workload, settings, groups)
                if groups
                else _kept_limit(writer, settings, hardware)
            )
            if limit:
                settings, facts["memory_limit"] = replace(settings, memory_limit=limit), limit
            planner = planner_for(workload, settings, hardware, link_bytes)
    except TimeIsUp:
        writer.begin()
        return None
    writer.begin(hardware=facts | asdict(hardware))
    if planner.prices_by_blocks and writer.history and not writer.history.note(WHOLE_MODEL):
        writer.history.set_note(WHOLE_MODEL, graph_to_json(workload.imported))
    return planner, groups


@contextmanager
def _planning_ahead(workload: Workload, settings: Settings, deadline: float) -> Iterator[None]:
    """While Ray starts, another thread does the slow work that needs no figures of the devices."""

    def work() -> None:
        # The search meets the same error again, and reports it.
        with suppress(Exception, TimeIsUp), time_limit(deadline):
            for name in _SLOW_IMPORTS:
                import_module(name)
            planner = planner_for(
                workload, settings, Hardware(devices_per_host=settings.devices), 0
            )
            planner.step_of(planner.rewrites(*ON_AT_FIRST))  # The workload keeps this graph.

    thread = threading.Thread(target=work, daemon=True)
    if not settings.predict_only:
        thread.start()
    yield
    if thread.is_alive():
        thread.join()


def _default_limit(workload: Workload, settings: Settings, groups: Sequence[DeviceGroup]) -> int:
    """What the devices have room for, unless the user gave a limit.

    It is 0 if no plan could come near it, since planning under a limit takes longer.
    """
    room = min(group.pool.room for group in groups)
    return room if not settings.memory_limit and 2 * unsharded_bytes(workload.step) > room else 0


def _kept_limit(writer: RunWriter, settings: Settings, hardware: Hardware) -> int | None:
    """The default limit of a predicted search. A run goes on under the one that it began with."""
    if settings.memory_limit:
        return None
    if writer.records:
        return writer.folder().memory_limit
    return default_limit(settings, hardware)


def _hardware(settings: Settings, groups: Sequence[DeviceGroup]) -> tuple[Hardware, Json]:
    """The figures for the cost model, and further facts for the run's description."""
    if not groups:
        return settings.cluster or Hardware(devices_per_host=settings.devices), {}
    pool = groups[0].pool
    hardware = settings.cluster or calibrate_cached(groups[0], settings.transport)
    return hardware, {"processor": pool.processor, "threads_per_device": pool.threads}


def _report(writer: RunWriter, deadline: float) -> None:
    try:
        with time_limit(deadline):
            write_report(writer.folder())
    except TimeIsUp:
        for outdated in (REPORT, TRACE):
            (writer.path / outdated).unlink(missing_ok=True)
        logger.warning("there was no time for the report. `shardtune report` writes it.")


def planner_for(
    workload: Workload, settings: Settings, hardware: Hardware, link_bytes: int
) -> Planner:
    accepts = (
        expressible(settings.target) if settings.target and settings.is_for_placements else None
    )
    return make_planner(workload, settings, hardware, link_bytes, accepts)
