"""The settings of a sweep, from lists of options."""

import itertools
import math
import random
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from securefed.errors import InputError
from securefed.learning.settings import Privacy
from securefed.rul.models.factory import Factory, factory_of
from securefed.rul.training import foreign_settings, is_own

MAX_RUNS = 10_000
FLEET_OPTIONS = (
    "subset",
    "devices",
    "clients",
    "split",
    "censor",
)  # these change the data, and so the baselines
CURVE_OPTIONS = (
    "model",
    "window",
    "features",
    "target",
    "strategy",
    "aggregation",
    "unit",
    "trust",
    "colluders",
    "dropouts",
)

STRATEGY_SETTINGS = {"fedprox": "proximal", "fedadam": "server_rate"}

Setting = dict[str, Any]


def named_models(given: Any) -> dict[str, Factory | None]:
    """The option `model` of a sweep: each model's name, with its factory if it is a user's own."""
    if isinstance(given, Mapping):
        raise InputError("model takes one model or a list of them, not a dict")
    several = isinstance(given, Iterable) and not isinstance(given, str) and not callable(given)
    models: dict[str, Factory | None] = {}
    for model in given if several else [given]:
        if isinstance(model, str) and not is_own(model):
            models[model] = None
            continue
        factory = factory_of(model)
        if any(other and other.function is factory.function for other in models.values()):
            continue
        # Two lambdas, say, have one name.
        names = (f"{factory.name} #{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain([factory.name], names) if name not in models)
        models[name] = replace(factory, name=name)
    return models


def as_lists(options: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each option that is given, as a list of distinct values."""
    lists = {}
    for name, given in options.items():
        if given is not None:
            several = isinstance(given, Iterable) and not isinstance(given, str)
            # NumPy's scalars become Python's, which JSON can hold.
            values = (
                value.item() if hasattr(value, "item") else value for value in (given if several else [given])
            )
            lists[name] = list(dict.fromkeys(values))
            if not lists[name]:
                raise InputError(f"the list for {name} is empty")
    return lists


def settings_of(lists: Mapping[str, list[Any]], sample: int | None, seeds: int) -> list[Setting]:
    """The grid, or a repeatable sample of it. A sample has the same settings at every epsilon and fleet."""
    kept = {name: values for name, values in lists.items() if name in ("epsilon", *FLEET_OPTIONS)}
    drawn = {name: values for name, values in lists.items() if name not in kept}
    size = math.prod(map(len, drawn.values()))
    count = size if sample is None else min(sample, size)
    runs = count * math.prod(map(len, kept.values())) * seeds
    if seeds < 1 or count < 1:
        raise InputError("seeds and sample must be at least 1")
    if runs > MAX_RUNS:
        raise InputError(f"a sweep has at most {MAX_RUNS:,} runs, and this one has {runs:,}: set sample")
    points = [_point(drawn, index) for index in sorted(random.Random(0).sample(range(size), count))]
    grid = itertools.product(itertools.product(*kept.values()), points)
    return unique(_relevant(dict(zip(kept, values, strict=True)) | point, lists) for values, point in grid)


def baselines_of(setting: Setting, largest_epsilon: float | None, fixed: Setting) -> dict[str, Setting]:
    """What a setting is compared with. `fixed` has the options that the sweep gives one value.

    Runs without privacy take the model's defaults, since options that suit noise would hold them back.
    """
    base = {name: setting[name] for name in (*FLEET_OPTIONS, "model", "window", "target") if name in setting}
    together = base | {name: setting[name] for name in ("colluders",) if name in setting}
    baselines = {
        "training alone": base | {"epsilon": math.inf, "strategy": "local"},
        "no privacy": together | {"epsilon": math.inf, "strategy": "fedavg"},
    }
    if largest_epsilon and setting["epsilon"] == largest_epsilon:
        own = {name: value for name, value in fixed.items() if name in setting}
        if "strategy" not in own:
            own.pop(STRATEGY_SETTINGS.get(setting.get("strategy", ""), ""), None)
        private = {name: setting[name] for name in ("epsilon", "assets") if name in setting}
        baselines["zero noise"] = together | {"strategy": "fedavg"} | own | private | {"zero_noise": True}
    return baselines


def unique(settings: Iterable[Setting]) -> list[Setting]:
    """The settings without repeats, in their order."""
    return list({repr(sorted(setting.items())): setting for setting in settings}.values())


def _point(lists: Mapping[str, list[Any]], index: int) -> Setting:
    point = {}
    for name, values in lists.items():
        index, place = divmod(index, len(values))
        point[name] = values[place]
    return point


def _relevant(setting: Setting, lists: Mapping[str, list[Any]]) -> Setting:
    """Leave out what would only repeat a run: options of privacy without it, and those of other models."""
    idle = set(Privacy.model_fields) - {"epsilon"} if setting["epsilon"] == math.inf else set()
    if "model" in setting:
        # One that no model of the sweep takes stays, and is refused.
        foreign = {model: foreign_settings(model, setting.get("window")) for model in lists["model"]}
        idle |= foreign[setting["model"]] - set.intersection(*foreign.values())
    for strategy, name in STRATEGY_SETTINGS.items():
        # Otherwise the strategies that it is compared with would turn into it.
        if strategy in lists.get("strategy", ()) and setting["strategy"] != strategy:
            idle.add(name)
    return {name: value for name, value in setting.items() if name not in idle}
