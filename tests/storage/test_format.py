"""The stored format: what the files hold, and that any layout can read what any other wrote."""

import hashlib
import json
import math
import re
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.harness import on_ranks
from trainer.base import memory
from trainer.base.errors import BadInput
from trainer.base.storage import open_store
from trainer.engine.state import Shard
from trainer.state.manifest import Damaged, Manifest, Piece, StoredTensor
from trainer.train.checkpoints import layout, open_checkpoint, reader, writer

from . import toy


@pytest.mark.parametrize("slots", [toy.ADAM, toy.ODDITIES], ids=["adam", "oddities"])
def test_any_layout_resumes_any_other(toy_job, slots):
    for step, (ranks, cut) in enumerate([(2, "each"), (3, "flat"), (2, "replicated"), (1, "each")]):
        assert toy.run(toy_job(ranks), step + 1, cut=cut, slots=slots) == step


def test_the_documented_format_can_be_read_without_our_code(toy_job, tmp_path):
    toy.run(toy_job(3), 5, cut="flat", slots=toy.ODDITIES)
    folder = tmp_path / "output/checkpoint-5"
    manifest = json.loads((folder / "manifest.json").read_text())
    files = [load_file(folder / file["name"]) for file in manifest["files"]]

    for slot, dtype in toy.ODDITIES.items():
        for name in toy.PARAMETERS:
            pieces, start = [], 0
            for first, count, each in manifest["tensors"][slot][name]["runs"]:
                for file in files[first : first + count]:
                    pieces.append(file[f"{name}/{slot}[{start}:{start + each}]"])
                    start += each
            assert torch.equal(torch.cat(pieces), toy.expected(name, slot, dtype, 5))

    for entry, tensors in zip(manifest["files"], files, strict=True):
        content, table = (folder / entry["name"]).read_bytes(), tensors["blocks_sha256"].numpy().tobytes()
        body, size = content.removesuffix(table), entry["block_size"]
        assert table == b"".join(hashlib.sha256(body[at : at + size]).digest() for at in range(0, len(body), size))
        assert (len(content), hashlib.sha256(table).hexdigest()) == (entry["size"], entry["blocks_sha256"])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 3)), max_size=12), st.integers(0, 30), st.integers(1, 30))
def test_runs_give_back_the_pieces_that_overlap_a_range(cuts, start, length):
    pieces, end = [], 0
    for file, count in cuts:
        pieces.append(Piece(file, end, end := end + count))
    tensor = StoredTensor.from_pieces((end,), "F32", reversed(pieces))
    assert list(tensor.pieces(start, start + length)) == [
        p for p in pieces if p.stop > start and p.start < start + length
    ]


@pytest.mark.parametrize("ranges", [[(0, 4), (3, 8)], [(0, 3), (4, 8)], [(0, 4)]], ids=["overlap", "gap", "short"])
def test_shards_that_do_not_tile_a_tensor_are_never_saved(ranges):
    ranks = [layout.describe([Shard("w", "weight", (8,), start, torch.zeros(stop - start))]) for start, stop in ranges]
    with pytest.raises(ValueError, match="do not tile"):
        layout.combine(ranks)


def test_a_tensors_entry_does_not_grow_with_the_ranks():
    def described(rank):
        start, stop = (min(edge * 6001, 3072 * 1000) for edge in (rank, rank + 1))
        return layout.describe([Shard("w", "weight", (3072, 1000), start, torch.empty(stop - start, device="meta"))])

    assert layout.combine([described(rank) for rank in range(512)])["weight"]["w"].runs == (
        (0, 511, 6001),
        (511, 1, 5489),
    )


def test_a_reader_fetches_little_besides_what_it_needs(toy_job, tmp_path, monkeypatch):
    toy.run(toy_job(2), 1)
    checkpoint = open_checkpoint(tmp_path / "output")
    fetched, read = {}, checkpoint.store.read

    def counting(key, start, stop):
        fetched[key, start] = stop - start
        return read(key, start, stop)

    monkeypatch.setattr(checkpoint.store, "read", counting)
    eighth = toy.Toy(7, 8)
    checkpoint.fill(eighth.shards())

    assert eighth.is_at(1)
    assert len({key for key, _ in fetched}) == 1
    assert sum(fetched.values()) < sum(file.size for file in checkpoint.manifest.files) / 3


def _advance_in_small_chunks(job):
    writer.CHUNK, writer.LEAST_MEMORY, reader.WINDOW = 8 << 10, 0, 12 << 10
    from trainer.train.checkpoints import checkpoints

    checkpoints.LEAST_MEMORY = 2 * writer.CHUNK
    return toy.advance(job, [1], slots=toy.ODDITIES), toy.advance(job, [], slots=toy.ODDITIES)


def test_tensors_may_span_chunks_and_windows(toy_job):
    assert on_ranks(1, _advance_in_small_chunks, toy_job()) == [(0, 1)]


@pytest.mark.parametrize(("buffers", "waits"), [(40, False), (3, True)])
def test_the_copy_waits_for_the_disk_only_when_its_memory_is_spent(tmp_path, monkeypatch, buffers, waits):
    monkeypatch.setattr(writer, "CHUNK", 4096)
    monkeypatch.setattr(writer, "LEAST_MEMORY", 0)
    values, disk, held = torch.arange(32 * 1024.0), threading.Event(), set()
    file = tmp_path / "shard-00000-00000000.safetensors"
    shard_writer = writer.ShardWriter(file, [Shard("w", "weight", values.shape, 0, values)], buffers * 4096)
    write = shard_writer._write
    monkeypatch.setattr(shard_writer, "_write", lambda *a: (disk.wait(), held.add(a[1].ctypes.data), write(*a))[-1])

    copying = threading.Thread(target=shard_writer.copy_out)
    copying.start()
    copying.join(0.2 if waits else None)
    assert copying.is_alive() == waits
    disk.set()
    copying.join()
    values.zero_()
    shard_writer.finish(durable=False)

    assert len(held) <= buffers
    assert torch.equal(load_file(file)["w/weight[0:32768]"], torch.arange(32 * 1024.0))


def test_a_flipped_bit_anywhere_is_noticed(toy_job, tmp_path):
    toy.run(toy_job(), 1)
    store = open_store(tmp_path / "output")
    (shard,), manifest = toy.shard_keys(store, 1), "checkpoint-1/manifest.json"
    size = len(store.read(shard))
    places = [(shard, offset) for offset in (0, 7, 40, size // 2, size - 3000, size - 1)]
    places += [(manifest, store.read(manifest).index(b'"samples": 7') + 11), (manifest, 0)]
    for key, offset in places:
        toy.flip_byte(store, key, offset)
        with pytest.raises(Damaged, match=re.escape(key)):
            open_checkpoint(tmp_path / "output").fill(toy.Toy(0, 1).shards())
        toy.flip_byte(store, key, offset)


def _resealed(fields):
    fields.pop("sha256")
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    return json.dumps(fields | {"sha256": digest}).encode()


def test_a_manifest_is_held_to_its_folder_and_to_formats_that_we_know(toy_job, tmp_path):
    toy.run(toy_job(), 1)
    fields = json.loads((tmp_path / "output/checkpoint-1/manifest.json").read_text())
    file = fields["files"][0]

    assert Manifest.decode(_resealed(fields | {"added_later": math.pi}), "url").step == 1
    for name in (f"../{file['name']}", f"/{file['name']}", f"{file['name']}/../../x", f"{file['name']}\n"):
        with pytest.raises(Damaged, match=r"files\.0\.name"):
            Manifest.decode(_resealed(fields | {"files": [file | {"name": name}]}), "url")
    with pytest.raises(BadInput, match="Upgrade") as raised:
        Manifest.decode(_resealed(fields | {"format": 2}), "url")
    assert not isinstance(raised.value, Damaged), "an older release would fall back, and then remove it"


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "used"),
    [
        ("0::/pod/job", "pod", "memory.max", "anon"),
        ("4:memory:/pod/job", "memory/pod", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_free_memory_heeds_the_control_groups_around_us(tmp_path, monkeypatch, membership, folder, limit, used):
    for level, allowed in ((folder, "1000"), (f"{folder}/job", "max")):
        (tmp_path / level).mkdir(parents=True)
        (tmp_path / level / limit).write_text(f"{allowed}\n")
        (tmp_path / level / "memory.stat").write_text(f"{used} 300\nfile 600\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    assert memory.free_memory() == 700


def test_a_ranks_share_of_host_memory_leaves_out_what_it_holds(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 100 * 2**30)
    held = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    assert memory.free_share(2, 40) == pytest.approx(20 * 2**30 - held, abs=2**24)
    assert memory.free_share(2, None) == memory.free_share(2, 400) == 50 * 2**30
    assert memory.free_share(2, 0.01) == 0
