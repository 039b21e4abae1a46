"""The extract stage: a dataset's images or videos become features, shard for shard."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, VltkError
from vltk.features import EMBEDDING, make_plan
from vltk.features.codebook import CODEBOOK, Codebook
from vltk.features.codes import CodesPlan
from vltk.features.given_boxes import GivenBoxes
from vltk.features.interface import Extent, Plan, member_types
from vltk.features.sharing import Lenders, meaning_of, siblings
from vltk.jobs.local import worker_count
from vltk.jobs.runner import Runner, open_runner
from vltk.progress import ProgressBar, say
from vltk.stages.adopt import Names, open_data
from vltk.stages.budget import announce, flop_rate
from vltk.store.artifact import Artifact, PathLike
from vltk.store.manifest import Kind
from vltk.store.output import Output, stem
from vltk.store.parts import Part
from vltk.store.shards import SUCCESS, Shard, replaced_by, survey_loans

if TYPE_CHECKING:
    from vltk.features.shard import ShardJob

START_SECONDS = 1
VECTORS_A_SECOND = 0.125  # of a video that is to be searched
DECODING_SECONDS_PER_PIXEL = 12e-9  # on one core, with the resize
MEMBER_OVERHEAD_BYTES = 900  # the tar's header and padding, and the array's header
KINDS_FOR = {
    "image": "region, grid, patch, codes or embedding",
    "video": "frame, audio or codes, or region with --fps",
}


def extract(
    dataset: Names,
    *,
    features: str = "region",
    output: PathLike | None = None,
    workers: int | None = None,
    part: str | None = None,
    runner: str = "local",
    device: str | None = None,
    precision: str | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Path:
    """Extract features from a dataset, and return the folder that holds them.

    The keywords are the options of `vltk extract`; `settings` are those of the kind of features. Calling it
    again finishes an interrupted run, and computes only the shards that the dataset has gained.
    """
    share = Part.parse(part)
    with open_runner(runner, workers) as opened:
        kinds: list[Kind] = ["dataset", "features"] if features == EMBEDDING else ["dataset"]
        given = open_data(dataset, *kinds, workers=workers)
        work = Extraction(given, features, settings, output, precision, opened, share)
        if work.out.is_complete:
            say(f"extract: {work.out.path} is already complete.")
            return work.out.path if dry_run else work.out.reuse(*work.files)
        if features == EMBEDDING:
            from vltk.stages.embedding import with_model_input

            if not (plan := with_model_input(work.plan, given, dry_run, workers=workers, device=device)):
                return work.out.path
            work.plan = plan
        work.arrange(device)
        work.announce()
        return work.out.path if dry_run else work.run(device)


class Extraction:
    """What is left to do of one features artifact. Torch is needed only from `arrange` on."""

    def __init__(
        self,
        given: Artifact,
        features: str,
        settings: dict[str, Any],
        output: PathLike | None,
        precision: str | None,
        runner: Runner,
        part: Part | None,
    ) -> None:
        self.source = source = given.inputs()[0] if given.kind == "features" else given
        self.runner, self.part = runner, part
        plan = plan_for(source, features, settings)
        self.boxes = GivenBoxes.read(source, settings.get("regions")) if settings.get("boxes") else None
        details = self.boxes.describe(plan.details) if self.boxes else plan.details
        self.details = json.loads(json.dumps(details))
        self.options = json.loads(json.dumps({"features": features, **plan.options, "precision": precision}))
        self.out = out = Output("features", f"{stem(source)}-{features}", self.options, [source], output)
        if isinstance(plan, CodesPlan) and not plan.is_given:
            plan = replace(plan, codebook=Codebook(out.path / CODEBOOK))
        self.plan, self.files = plan, [CODEBOOK] if isinstance(plan, CodesPlan) else []

        self.finished = set(source.shards) - set(out.waiting(source.shards))
        if self.finished:
            refuse_to_mix(out, self.details | {"weights": plan.weights_hash()})
        has_begun = self.finished or (self.files and out.manifest.details)
        self.precision = out.manifest.details["precision"] if has_begun else precision

    def arrange(self, device: str | None) -> None:
        """Settle the hardware, the shards that this run makes, and which of their rows need no work."""
        from vltk.stages.codebooks import Fitting
        from vltk.stages.placement import Placement

        plan, source, out, details = self.plan, self.source, self.out, self.details
        self.place = Placement.choose(self.runner, device, self.precision)
        details["precision"] = self.place.precision
        self.own = [shard for shard in source.shards if not self.part or self.part.owns(shard.number)]
        waiting = [shard for shard in self.own if shard not in self.finished]
        self.staff = self.place.staff(self.runner, plan.media, len(waiting))
        self.fitting = None
        if isinstance(plan, CodesPlan) and not plan.book.file.is_file():
            self.fitting = Fitting(plan, source)
        alike = [] if self.boxes or self.fitting else list(siblings(source, out.path, self.options))
        if alike:
            details["weights"] = plan.weights_hash()
        lenders = Lenders([each for each in alike if each.manifest.details == details], plan.media)
        self.replaced = replaced_rows(source, waiting, out.manifest.revisions)
        self.borrowed = {
            shard: without(lenders.rows_for(shard, out.shard(shard.number)), self.replaced[shard])
            for shard in waiting
        }

    def announce(self) -> None:
        plan, place, staff, cores = self.plan, self.place, self.staff, self.runner.cores
        if shared := sum(map(len, self.borrowed.values())):
            say(
                f"extract: {shared:,} {plan.media}s are shared with another dataset, "
                "whose features they borrow."
            )
        extents = extents_left(self.borrowed, self.replaced)
        self.done = sum(len(shard.stored(["key"])) for shard in self.finished.intersection(self.own))
        self.total = self.done + shared + extents.total()
        disk_bytes, flops, pixels = needs(plan, self.details, self.boxes, extents)
        flops += self.fitting.flops() if self.fitting else 0
        rate = flop_rate(place.device.type, place.precision, cores) * (staff.workers if staff.has_gpu else 1)
        all_left = len(self.source.shards) - len(self.finished)
        announce(
            f"extract: {self.options['features']} features of {extents.total():,} {plan.media}s ({place})",
            self.out.path,
            disk_bytes=disk_bytes * all_left / max(len(self.borrowed), 1),  # all the parts fill one disk
            seconds=START_SECONDS + flops / rate + pixels * DECODING_SECONDS_PER_PIXEL / cores,
            rows=None if self.part else extents.total(),
            rows_done=self.done + shared,
        )

    def run(self, device: str | None) -> Path:
        from vltk.features.shard import extract_shard, load_extractor

        out, shards = self.out, self.source.shards
        self.details["weights"] = self.details.get("weights") or self.plan.weights_hash()
        with out.writing(self.part):
            waiting = self._catch_up() if self.part else list(self.borrowed)
            out.manifest.details = self.details
            out.save()
            try:
                if isinstance(self.plan, CodesPlan):
                    self._settle_codebook(self.plan, device)
                bar = ProgressBar("extract", self.total, f"{self.plan.media}s", self.done)
                with out.side_by_side(), bar:
                    self.runner.each(
                        extract_shard, map(self._job, waiting), self.staff, bar.advance, out.path
                    )
            finally:
                load_extractor.cache_clear()
            if self.part and out.leaves_to_others(len(out.waiting(shards))):
                return out.path
            counts = count_rows(out.with_shards(len(shards)), self.plan.media)
            return out.finish(counts, shards=len(shards), files=self.files)

    def _catch_up(self) -> list[Shard]:
        """This part's shards. Others may have fitted the codebook since, or begun on other hardware."""
        left = self.out.waiting(self.source.shards)
        if self.fitting and self.fitting.plan.book.file.is_file():
            self.fitting, self.details["weights"] = None, self.plan.weights_hash()
        if not self.out.is_alone or len(left) < len(self.source.shards):
            self.details["precision"] = self.out.manifest.details["precision"]
            refuse_to_mix(self.out, self.details)
        return [shard for shard in left if shard in self.borrowed]

    def _settle_codebook(self, plan: CodesPlan, device: str | None) -> None:
        from vltk.devices import PRECISIONS, choose_device
        from vltk.stages.codebooks import keep_codebook

        if self.fitting:
            staff = self.staff
            cores = min(staff.workers * staff.cores_each, max(worker_count(), staff.cores_each))
            self.fitting.run(choose_device(device), PRECISIONS[self.details["precision"]], cores)
            self.details["weights"] = plan.weights_hash()
            self.out.save()
        keep_codebook(plan, self.out.path / CODEBOOK)

    def _job(self, shard: Shard) -> "ShardJob":
        from vltk.devices import PRECISIONS
        from vltk.features.shard import ShardJob

        return ShardJob(
            shard,
            self.out.shard(shard.number),
            self.plan,
            self.details,
            json.dumps([meaning_of(self.options), self.details], sort_keys=True),
            self.boxes and self.boxes.only(shard.index(["key"])["key"]),
            self.borrowed[shard],
            self.replaced[shard],
            self.place.device,
            PRECISIONS[self.details["precision"]],
            self.staff.cores_each,
        )


def options_like(features: Artifact) -> dict[str, Any]:
    """The keywords of `extract` that give another dataset features that mean the same as these."""
    has_codebook = CODEBOOK in features.manifest.files
    return features.manifest.options | ({"codebook": str(features.path)} if has_codebook else {})


def plan_for(source: Artifact, features: str, settings: dict[str, Any]) -> Plan:
    media = source.media
    if media not in KINDS_FOR:
        raise UsageError(
            f"{source.path} holds {media}, which needs no extraction: give it to `vltk pretrain`."
        )
    if source.manifest.options.get("source") == "r2r":
        raise UsageError(f"{source.path} has no panoramas: `vltk import` the features of its views.")
    if (features, media) == ("codes", "video") and not (settings.get("over") or settings.get("codebook")):
        settings = settings | {"over": "frame"}
    if (features, media) == (EMBEDDING, "video") and settings.get("fps") is None:
        settings = settings | {"fps": VECTORS_A_SECOND}
    plan = make_plan(features, **settings)
    if plan.media != media:
        raise UsageError(
            f"These {features} features are made from {plan.media}s, but {source.path} holds {media}s: "
            f"choose --features {KINDS_FOR[media]}."
        )
    return plan


def refuse_to_mix(out: Output, details: dict[str, Any]) -> None:
    """Equal options are not enough: a model's folder can change, and new rows can bring new labels."""
    earlier = out.manifest.details
    if changed := [name for name in details if name != "widths" and details[name] != earlier.get(name)]:
        raise UsageError(
            f"{out.path} was made with other {' and '.join(changed)} than this run has: "
            "delete it, or choose another -o."
        )


def replaced_rows(source: Artifact, shards: list[Shard], revisions: list[int]) -> dict[Shard, set[str]]:
    """Each shard's keys that an update has replaced, and that no revision of the features will show.

    A shard that is made again belongs to an earlier revision, whose models still read the rows it had then.
    """
    found: dict[Shard, set[str]] = {}
    for start, count in pairwise([0, *revisions, len(source.shards)]):
        own = [shard for shard in shards if start <= shard.number < count]
        later = replaced_by(source.shards[:count]) if own else {}
        for shard in own:
            keys = shard.index(["key"])["key"].to_pylist() if later else ()
            found[shard] = {key for key in keys if later.get(key, 0) > shard.number}
    return found


def without(rows: pa.Table, keys: Iterable[str]) -> pa.Table:
    return rows.filter(~pc.field("key").isin(pa.array(keys, pa.string())))


def extents_left(borrowed: dict[Shard, pa.Table], replaced: dict[Shard, set[str]]) -> Counter[Extent]:
    """Of the samples in these shards whose features must be computed."""
    found: Counter[Extent] = Counter()
    survey_loans(list(borrowed))
    for shard, lent in borrowed.items():
        shard.require_loans()
        stored = without(shard.stored(["key", *Extent._fields]), [*lent["key"].to_pylist(), *replaced[shard]])
        found.update(map(Extent.of, stored.to_pylist()))
    return found


def needs(
    plan: Plan, details: dict[str, Any], given: GivenBoxes | None, extents: Counter[Extent]
) -> tuple[float, float, float]:
    """The bytes to write, the FLOPs to compute, and the pixels to decode."""
    costs = [(count, plan.cost(extent)) for extent, count in extents.items()]
    rows = extents.total() * given.mean_count() if given else sum(count * cost.rows for count, cost in costs)
    row_bytes = sum(details["widths"][name] * dtype.itemsize for name, dtype in member_types(details).items())
    return (
        rows * row_bytes + extents.total() * len(details["widths"]) * MEMBER_OVERHEAD_BYTES,
        sum(count * cost.flops for count, cost in costs),
        sum(count * extent.height * extent.width for extent, count in extents.items()),
    )


def count_rows(features: Artifact, media: str) -> dict[str, int]:
    """The manifest's counts. Failures are reported, and are an error if nothing else is left."""
    tally = features.index(["error_message"])["error_message"].value_counts().to_pylist()
    messages = Counter({each["values"]: each["counts"] for each in tally})
    successes, failures = messages.pop(None, 0), messages.total()
    cause = messages.most_common(1)[0][0] if failures else "the dataset holds none"
    if not successes:
        raise VltkError(f"No {media} gave features ({cause}): check the dataset with `vltk inspect`.")
    if failures:
        say(f"extract: {failures:,} of {successes + failures:,} {media}s failed, most often with: {cause}.")
    return {"rows": successes + failures, SUCCESS: successes, "failed": failures}
