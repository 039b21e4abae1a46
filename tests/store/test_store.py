import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import webdataset

from vltk.errors import UsageError, VltkError
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact
from vltk.store.files import atomic_folder
from vltk.store.manifest import UNNAMED_INPUT
from vltk.store.output import Output
from vltk.store.samples import Samples
from vltk.store.splits import resolve_splits

SCHEMA = pa.schema({"key": pa.string(), "status": pa.string()})


def members(key):
    return {"jpg": key.encode() * 300, "txt": b"caption " + key.encode()}


def write(out, shards=2):
    """Each shard has two samples and, between them, a failed row."""
    with out.writing():
        for number in range(shards):
            if not out.shard(number).is_finished():
                with out.shard(number).writer(SCHEMA, ["jpg", "txt"]) as writer:
                    for key in (f"{number}c", f"{number}a"):
                        writer.add({"key": key, "status": "success"}, members(key))
                    writer.add({"key": f"{number}b", "status": "failed"})
                    writer.tables["captions"] = pa.table({"id": [str(number)], "media": [[f"{number}a"]]})
        return Artifact.open(out.finish({"success": 2 * shards}, shards=shards))


def dataset(shards=2, **options):
    return write(Output("dataset", "toy", options), shards)


def test_samples_are_read_by_offset_in_any_order():
    found = Samples(dataset(), ["txt", "jpg"]).read(np.array([3, 0, 3, 1]))
    assert found == [members(key) for key in ("1c", "0a", "1c", "0c")]


def test_stock_webdataset_reads_the_same_samples():
    tars = [str(shard.tar_path) for shard in dataset().shards]
    samples = {
        s["__key__"]: {"jpg": s["jpg"], "txt": s["txt"]}
        for s in webdataset.WebDataset(tars, shardshuffle=False)
    }
    assert samples == {key: members(key) for key in ("0a", "0c", "1a", "1c")}


def test_a_shard_that_fails_leaves_nothing_and_the_artifact_stays_incomplete():
    out = Output("dataset", "toy", {})
    with pytest.raises(OSError, match="full"), out.writing(), out.shard(0).writer(SCHEMA, ["jpg"]) as writer:
        writer.add({"key": "a", "status": "success"}, {"jpg": b"x"})
        raise OSError("full")
    assert {path.name for path in out.path.iterdir()} <= {"vltk.json", ".lock"}
    with pytest.raises(VltkError, match="incomplete"):
        Artifact.open(out.path)


def test_other_options_get_another_default_folder_and_are_refused_in_the_same_one():
    first = dataset(size=1, nested={"a": 1})
    assert dataset(size=2, nested={"a": 1}).path != first.path
    with pytest.raises(UsageError, match=r"nested\.a 1, not 3; size 1, not 2"):
        Output("dataset", "toy", {"size": 2, "nested": {"a": 3}}, folder=first.path)


def test_a_folder_with_the_users_files_is_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    with pytest.raises(UsageError, match="did not write"):
        Output("dataset", "toy", {}, folder=tmp_path)


def test_there_is_one_writer_at_a_time():
    with Output("dataset", "toy", {}).writing(), pytest.raises(VltkError, match="Another process"):
        dataset()


def test_features_follow_a_growing_dataset_and_a_model_pins_its_revision():
    features = write(Output("features", "f", {}, [dataset()]))
    model = write(Output("model", "m", {}, [features]), shards=0)

    grown = Output("features", "f", {}, [dataset(shards=3)])
    assert grown.path == features.path
    assert not grown.is_complete
    features = write(grown, shards=3)
    assert Output("model", "m", {}, [features]).path != model.path
    (pinned,) = model.inputs()
    assert len(pinned.shards) == len(pinned.inputs()[0].shards) == 2
    assert len(features.inputs()[0].shards) == 3


def test_a_workspace_can_be_moved(workspace, tmp_path):
    features = write(Output("features", "f", {}, [dataset()]))
    moved = shutil.move(workspace, tmp_path / "elsewhere")
    assert Artifact.open(moved / features.path.name).inputs()[0].path.parent == moved.resolve()


def test_a_changed_input_is_noticed():
    source = dataset()
    features = write(Output("features", "f", {}, [source]))
    shutil.copy(source.shards[0].table_path("captions"), source.shards[1].table_path("captions"))
    with pytest.raises(VltkError, match="has changed since"):
        features.inputs()
    with pytest.raises(UsageError, match="has since changed"):
        Output("features", "f", {}, [Artifact.open(source.path)], features.path)


@pytest.mark.parametrize("name", ["00001.tar", "00001.parquet", "tables/captions/00001.parquet"])
@pytest.mark.parametrize("damage", ["delete", "truncate"])
def test_verify_names_a_damaged_file(name, damage):
    path = dataset().path
    assert verify(path) == []
    (path / name).unlink() if damage == "delete" else (path / name).write_bytes(
        (path / name).read_bytes()[:-20]
    )
    (problem,) = verify(path)
    assert problem.startswith(name)


def test_a_truncated_tar_is_an_error_and_not_a_short_sample():
    source = dataset()
    source.shards[0].tar_path.write_bytes(source.shards[0].tar_path.read_bytes()[:700])
    with pytest.raises(VltkError, match="ends early"):
        Samples(source, ["jpg"]).read(np.array([1]))


@pytest.mark.parametrize(
    ("text", "message"), [("{", "damaged"), (json.dumps({"format_version": 99}), "upgrade")]
)
def test_an_unreadable_manifest_is_explained(tmp_path, text, message):
    (tmp_path / "vltk.json").write_text(text)
    with pytest.raises(VltkError, match=message):
        Artifact.open(tmp_path)


def test_the_names_for_validation_stand_for_one_another():
    assert resolve_splits("train+val", ["train", "dev"]) == ["train", "dev"]
    with pytest.raises(UsageError, match="Unknown split 'test'"):
        resolve_splits("test", ["train", "dev"])


def test_a_lost_table_part_is_an_error_until_its_shard_is_made_again():
    source = dataset()
    source.shards[1].table_path("captions").unlink()
    with pytest.raises(VltkError, match="missing"):
        source.table("captions")
    assert not Output("dataset", "toy", {}).is_complete
    assert len(dataset().table("captions")) == 2


def test_the_command_that_finishes_an_artifact_follows_a_moved_workspace(workspace, tmp_path):
    source = dataset()
    out = Output("features", "f", {}, [source])
    with out.writing():
        out.manifest.command = f"vltk extract {UNNAMED_INPUT}"
        out.save()
    moved = shutil.move(workspace, tmp_path / "my disk").resolve()
    assert (
        Artifact.peek(moved / out.path.name).how_to_finish
        == f"finish it with `vltk extract '{moved / source.path.name}'`."
    )


@pytest.mark.parametrize("name", [".", "new"])
def test_a_folder_that_fails_to_be_written_leaves_nothing(tmp_path, name):
    with pytest.raises(OSError, match="full"), atomic_folder(tmp_path / name) as whole:
        whole.mkdir()
        (whole / "half").touch()
        raise OSError("full")
    assert not list(tmp_path.iterdir())
