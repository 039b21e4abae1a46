"""Whatever is stored comes back, to vltk and to the standard library, and any damage is found."""

import tarfile

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from vltk.stages.verify import verify
from vltk.store.artifact import Artifact
from vltk.store.output import Output
from vltk.store.parts import Part
from vltk.store.samples import Samples

SCHEMA = pa.schema({"key": pa.string(), "status": pa.string()})
SIZES = st.sampled_from([0, 1, 511, 512, 513, 70_000])  # about a tar's blocks
# Shards of rows, each with its two members' sizes, or failed. The first is stored.
SHARDS = st.lists(st.lists(st.none() | st.tuples(SIZES, SIZES), max_size=4), max_size=3).map(
    lambda shards: [[(3, 0)], *shards]
)


def written(folder, shards, order=None):
    """The artifact, and its samples by key. Within a shard, rows arrive backwards."""
    out, samples = Output("dataset", "toy", {}, folder=folder), {}
    with out.writing():
        for number in order or range(len(shards)):
            with out.shard(number).writer(SCHEMA, ["jpg", "txt"]) as writer:
                for at, sizes in reversed(list(enumerate(shards[number]))):
                    key, random = f"{number}{at}", np.random.default_rng([number, at])
                    if sizes:
                        samples[key] = dict(zip(("jpg", "txt"), map(random.bytes, sizes), strict=True))
                    writer.add({"key": key, "status": "success" if sizes else "failed"}, samples.get(key))
        path = out.finish({"success": len(samples)}, shards=len(shards))
    return Artifact.open(path), dict(sorted(samples.items()))


@given(SHARDS, st.lists(st.integers(0, 100), min_size=1, max_size=12))
def test_any_samples_come_back_in_any_order(tmp_path_factory, shards, picks):
    artifact, samples = written(tmp_path_factory.mktemp("store"), shards)
    numbers, in_order = np.array(picks) % len(samples), list(samples.values())
    assert Samples(artifact, ["jpg", "txt"]).read(numbers) == [in_order[number] for number in numbers]
    unpacked = {}
    for shard in artifact.shards:
        with tarfile.open(shard.tar_path) as tar:
            for member in tar:
                key, extension = member.name.split(".")
                unpacked.setdefault(key, {})[extension] = tar.extractfile(member).read()
    assert unpacked == samples


@settings(max_examples=15)
@given(SHARDS, st.data())
def test_a_fingerprint_is_of_the_content_and_not_of_when_or_where(tmp_path_factory, shards, data):
    def fingerprint(*arguments):
        return written(tmp_path_factory.mktemp("store"), *arguments)[0].fingerprint

    order = data.draw(st.permutations(range(len(shards))))
    assert fingerprint(shards) == fingerprint(shards, order) != fingerprint([[(4, 0)], *shards[1:]])


@given(SHARDS, st.data())
def test_a_flipped_bit_in_any_tar_is_found(tmp_path_factory, shards, data):
    artifact, _ = written(tmp_path_factory.mktemp("store"), shards)
    assert not verify(artifact.path)
    tar = artifact.shards[data.draw(st.integers(0, len(shards) - 1))].tar_path
    content = bytearray(tar.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    tar.write_bytes(content)
    assert [tar.name in fault for fault in verify(artifact.path)] == [True]


@given(st.integers(1, 50), st.integers(0, 1000))
def test_each_shard_belongs_to_one_part(parts, shard):
    assert sum(Part.parse(f"{number}/{parts}").owns(shard) for number in range(1, parts + 1)) == 1
