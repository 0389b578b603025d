"""The part of the page about one training stage: its curves, and how much each layer has changed."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from chain.experiment.metrics import ProgressRecord
from chain.report.charts import Curve, Scale, heat_map, line_chart
from chain.report.history import History
from chain.report.markup import tag

_OBJECTIVES = (
    ("objective", "Chain objective", "Log-probability per output frame. Only train has dropout and masking"),
    ("xent", "Cross-entropy objective", "Log-probability per output frame at output-xent"),
)
_SCHEDULES: tuple[tuple[str, str, str, Scale, str], ...] = (
    ("learning_rate", "Learning rate", "On a log scale", "log", ".3g"),
    ("dropout", "Dropout", "Proportion", "from zero", ".3f"),
    ("frames_per_second", "Throughput", "Input frames per second, without padding", "from zero", ",.0f"),
)


def named(history: History) -> Element:
    """The experiment's name beside its colour."""
    return tag("span", tag("i", cls=f"swatch {history.colour}"), history.name, cls="name")


def stage_charts(stage: str, all_histories: Sequence[History]) -> list[Element | None]:
    histories = [history for history in all_histories if stage in history.rounds]
    epochs = max(_planned_epochs(history.rounds[stage]) for history in histories)

    def curves(field: str, label: str = "", style: str = "") -> list[Curve]:
        """Those of the experiments that use this value: an xent or a dropout that is always 0 is off."""
        found = []
        for history in histories:
            points = [(record.epoch, getattr(record, field)) for record in history.rounds[stage]]
            if any(value for _, value in points):
                found.append(Curve(f"{history.name} {label}".strip(), f"{history.colour} {style}", points))
        return found

    objectives = []
    for field, title, unit in _OBJECTIVES:
        train, valid = curves(f"train_{field}", "train", "train"), curves(f"valid_{field}", "validation")
        key = tag(
            "span", tag("span", "train", cls="train"), tag("span", "validation") if valid else None, cls="key"
        )
        objectives.append(line_chart(title, unit, train + valid, epochs, "after the start", ".4f", key))
    schedules = [
        line_chart(title, unit, curves(field), epochs, scale, form)
        for field, title, unit, scale, form in _SCHEDULES
    ]
    is_overlay = len(all_histories) > 1
    return [
        tag("p", *map(named, histories), cls="legend") if is_overlay else None,
        tag("div", *objectives, cls="charts large"),
        tag("div", *schedules, cls="charts"),
        tag("div", *(_changes(history, stage, is_overlay) for history in histories), cls="charts large"),
    ]


def _planned_epochs(rounds: Sequence[ProgressRecord]) -> float:
    """Where the stage ends, so that an unfinished one shows how far it has come."""
    last = rounds[-1]
    return max(0.0, last.epoch * last.num_steps / max(last.step, 1), *(record.epoch for record in rounds))


def _changes(history: History, stage: str, is_overlay: bool) -> Element | None:
    rounds = history.rounds[stage]
    rows = {
        name: [(record.epoch, record.parameter_change.get(name)) for record in rounds]
        for name in rounds[-1].parameter_change
    }
    title = tag("span", "Parameter change by layer ", named(history) if is_overlay else None)
    unit = f"Norm of the change over {rounds[0].step:,} steps, relative to the norm of the parameters"
    return heat_map(title, unit, rows, _planned_epochs(rounds))
