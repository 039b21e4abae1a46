"""One run of the extract stage: what is left to do, on which hardware, and doing it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vltk.errors import UsageError
from vltk.features import EMBEDDING, make_plan
from vltk.features.codebook import CODEBOOK, Codebook
from vltk.features.codes import CodesPlan
from vltk.features.given_boxes import GivenBoxes
from vltk.features.interface import Plan
from vltk.features.sharing import Lenders, meaning_of, siblings
from vltk.jobs.local import worker_count
from vltk.jobs.runner import Runner
from vltk.progress import ProgressBar, say
from vltk.stages.budget import announce, flop_rate
from vltk.stages.extract.rows import count_rows, extents_left, needs, replaced_rows, without
from vltk.store.artifact import Artifact, PathLike
from vltk.store.output import Output, stem
from vltk.store.parts import Part
from vltk.store.shards import SUCCESS, Shard

if TYPE_CHECKING:
    from vltk.features.shard import ShardJob

START_SECONDS = 1
VECTORS_A_SECOND = 0.125  # of a video that is to be searched
DECODING_SECONDS_PER_PIXEL = 12e-9  # on one core, with the resize
KINDS_FOR = {
    "image": "region, grid, patch, codes or embedding",
    "video": "frame, audio or codes, or region with --fps",
}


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
        self.precision = out.manifest.details["precision"] if has_begun else precision or plan.usual_precision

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
        if waiting and plan.media == "video" and self.staff.workers == 1:
            from vltk.media.isolation import start_decoders

            start_decoders(min(self.staff.cores_each, source.manifest.counts.get(SUCCESS, 1)))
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
