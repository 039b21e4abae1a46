"""A model's report: how it learned, and where its words look. Only the latter needs torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from vltk.progress import format_seconds
from vltk.reports.page import Block, Facts, Note, Plot, Plots, Table
from vltk.reports.plots import Line, curves
from vltk.reports.wording import label
from vltk.stages.report.subject import Rows, Subject, rows_of
from vltk.stages.smaller import BESIDE, DISTILLED, SIDES, measured_on
from vltk.store.names import METRICS
from vltk.store.parquet import read_parquet
from vltk.train.history import HELD_OUT

MOST_POINTS = 200
MOST_MARKS = 40
NOT_CURVES = ("step", "seconds")
OF_THE_OPTIMISER = ("learning_rate", "gradient_norm")


class Model(Subject):
    @cached_property
    def _metrics(self) -> pa.Table:
        """An imported model has none, nor has a run that is yet to save a checkpoint."""
        if METRICS in self.artifact.manifest.files and self.artifact.manifest.complete:
            return read_parquet(self.artifact.file(METRICS))
        path = self.artifact.path / METRICS
        return read_parquet(path) if path.is_file() else pa.table({"step": pa.array([], pa.int64())})

    def headlines(self) -> Mapping[str, Any]:
        manifest, metrics = self.artifact.manifest, self._metrics
        found = {
            "system": " ".join(filter(None, map(manifest.options.get, ("arch", "size")))) or None,
            "parameters": manifest.counts.get("parameters"),
        }
        if metrics:
            found |= {"steps": len(metrics), "training time": format_seconds(metrics["seconds"][-1].as_py())}
        for name in ("loss", "score"):
            if HELD_OUT + name in metrics.column_names:
                found[f"last held-out {name}"] = metrics[HELD_OUT + name].drop_null()[-1].as_py()
        return found

    def sections(self) -> Mapping[str, Callable[[], Iterable[Block]]]:
        return {
            "Beside its original": self._beside_original,
            "Learning": self._learning,
            "Where the words look": self._attention,
        }

    def rows(self) -> Rows:
        return self._metrics.column_names, rows_of([self._metrics])

    def _beside_original(self) -> Iterator[Block]:
        """What `distil` and `export --int8` measured."""
        if not (found := self.artifact.manifest.details.get(BESIDE)):
            return
        rows = [["weights, MB", *(found["bytes"][side] / 1e6 for side in SIDES)]]
        for task, own in found["tasks"].items():
            rows.append([f"{task}: examples a second", *(own[side]["examples_per_second"] for side in SIDES)])
            for name in own["smaller"]["scores"]:
                rows.append([f"{task}: {label(name)}", *(own[side]["scores"].get(name) for side in SIDES)])
        yield Table([found["hardware"], "original", "this one"], rows)
        yield from map(Note, measured_on(found))

    def _learning(self) -> Iterator[Block]:
        if not (metrics := self._metrics):
            yield Note("No step of training is recorded here.")
            return
        names = dict.fromkeys(name.removeprefix(HELD_OUT) for name in metrics.column_names)
        order = {"loss": -2, "score": -1} | dict.fromkeys(OF_THE_OPTIMISER, 1)
        if (run := -(-len(metrics) // MOST_POINTS)) > 1:
            yield Note(f"Each point of a training curve is the mean of {run:,} steps.")
        plotted = sorted(names.keys() - set(NOT_CURVES), key=lambda name: (order.get(name, 0), name))
        if DISTILLED in self.artifact.manifest.options:
            yield Note("The training losses are mixed with the teacher's, and the held-out ones are not.")
        once = {  # which makes no curve
            name: values[0].as_py()
            for name in plotted
            if name not in metrics.column_names and len(values := metrics[HELD_OUT + name].drop_null()) == 1
        }
        yield Plots([self._plot(name, run) for name in plotted if name not in once])
        if once:
            yield Facts({f"{label(name)}, held out": value for name, value in once.items()})

    def _plot(self, name: str, run: int) -> Plot:
        metrics, lines = self._metrics, []
        steps = metrics["step"].to_numpy()
        for column, title in ((name, "training"), (HELD_OUT + name, "held out")):
            if column not in metrics.column_names:
                continue
            values = metrics[column].cast(pa.float64()).to_numpy()
            known = np.flatnonzero(np.isfinite(values))  # a step may have only some of the losses
            is_few = column != name and len(known) <= MOST_POINTS
            _, groups, sizes = np.unique(
                known // (1 if is_few else run), return_inverse=True, return_counts=True
            )
            x, y = (np.bincount(groups, one[known]) / sizes for one in (steps, values))
            lines.append(Line(title, x, y, is_few and len(known) <= MOST_MARKS, colour=int(column != name)))
        title = label(name).replace("_", " ")
        if name in metrics.column_names and name not in ("loss", *OF_THE_OPTIMISER):
            title = f"{title} loss"
        return curves(
            title[0].upper() + title[1:] + ", held out" * (name not in metrics.column_names), lines, "step"
        )

    def _attention(self) -> Iterator[Block]:
        if not self.artifact.manifest.complete:
            yield Note("This is shown once training has finished.")
            return
        from vltk.stages.report.attention import where_words_look

        yield from where_words_look(self.artifact)


SUBJECT = Model
