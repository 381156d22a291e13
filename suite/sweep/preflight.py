"""Finding, before any run starts, what would make one fail: on the machine that will do it."""

from dataclasses import replace

from ibpbench.backends.footprint import Footprint, StepShape, training_footprint
from ibpbench.backends.inputs import check_clip
from ibpbench.backends.trainer import Trainer
from ibpbench.datasets.dataset import Dataset
from ibpbench.suite.diagnostics.probe import probe_for, require_room_for_spectrum
from ibpbench.suite.evaluation import labels_for
from ibpbench.suite.sweep.spec import RunSpec
from ibpbench.suite.sweep.station import Station
from ibpbench.suite.training.recipe import Recipe
from ibpbench.suite.training.schedule import step_shape


def settle_devices(station: Station, specs: list[RunSpec]) -> list[RunSpec]:
    """`specs` with "auto" replaced by the kind of device that it means here."""
    return [
        replace(spec, device=station.backend(spec).device.partition(":")[0])
        if spec.device == "auto"
        else spec
        for spec in specs
    ]


def footprint(spec: RunSpec, data: Dataset) -> Footprint:
    """The memory that a run takes at its peak."""
    parameters = spec.parameter_count(data)
    tuned = spec.architecture.model == "two-layer" and spec.clip is None
    recipe, count = spec.recipe, len(data)
    step = step_shape(recipe, count) if isinstance(recipe, Recipe) else StepShape(count)
    host, device = training_footprint(
        parameters,
        data.x.size,
        spec.dtype,
        spec.optimizer,
        step,
        tuned=tuned,
        gpu=spec.device != "cpu",
    )
    if spec.method == "flow":  # two trajectories go side by side, and the start is kept
        return Footprint(2 * host, 2 * device)
    return Footprint(host + (4 * parameters if spec.diagnostics else 0), device)


def require_feasible(station: Station, specs: list[RunSpec]) -> None:
    """Refuse a missing device, settings that do not suit the data, or runs too large to fit."""
    footprints = [footprint(spec, station.data.train) for spec in specs]
    for clip in {spec.clip for spec in specs}:
        for split in station.data.splits.values():
            check_clip(clip, split.x)
    for spec in {_kind(spec): spec for spec in specs}.values():
        _rehearse(spec, station)
    for spec in {(spec.backend, spec.device): spec for spec in specs}.values():
        alike = [f for s, f in zip(specs, footprints, strict=True) if s.device == spec.device]
        _require_room(spec, sorted(alike, key=sum, reverse=True), station)


def _kind(spec: RunSpec) -> tuple[object, ...]:
    """What a backend's willingness to train can depend on."""
    kernels = spec.backend, spec.device, spec.dtype, spec.method, spec.clip, spec.tf32
    return *kernels, repr(spec.architecture.model), spec.diagnostics


def _rehearse(spec: RunSpec, station: Station) -> None:
    """Set up the narrowest such run on one example, so that its own checks can speak."""
    data, backend = station.data.train.take([0]), station.backend(spec)
    net = replace(spec, architecture=replace(spec.architecture, width=1)).initial_network(data)
    y = labels_for(net, data)
    Trainer(backend, net, data.x, y, spec.optimizer, clip=spec.clip, tf32=spec.tf32)
    if spec.diagnostics:
        probe_for(spec.diagnostics, net, data, spec.recipe, backend)
        if set(spec.diagnostics.record or ["drift"]) - {"movement", "layers"}:
            count = len(station.data.train.labels[: spec.diagnostics.examples])
            require_room_for_spectrum(backend, count)


def _require_room(spec: RunSpec, largest_first: list[Footprint], station: Station) -> None:
    together = largest_first[: station.workers]
    needed = Footprint(
        sum(host for host, _ in together),
        sum(device for _, device in together[: station.sharers(spec)]),
    )
    if len(together) == 1:
        station.backend(spec).require_room(needed, "the largest run")
    else:
        task = f"training the {len(together)} largest runs at once"
        station.backend(spec).require_room(needed, task, "use fewer --workers, or smaller networks")
