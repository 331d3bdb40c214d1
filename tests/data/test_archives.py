"""Photos as services receive them: packed, in a bucket, some of them bad, and not to be kept."""

import io
import shutil
import tarfile
import zipfile

import pytest

from tests.data.pictures import picture, save
from tests.storage.buckets import bucket, s3_server  # noqa: F401
from trainer.base.errors import BadInput
from trainer.base.storage import open_store, work_folders
from trainer.config import Settings
from trainer.data import archives, forgetting, gather_subjects


def content(subjects):
    return [[(photo.digest, photo.caption, photo.mask_digest) for photo in subject.photos] for subject in subjects]


def pack(path, members):
    """A member's content is bytes, or a link's target."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members:
                info = zipfile.ZipInfo(name)
                info.external_attr = (0o120777 if isinstance(data, str) else 0o100644) << 16
                archive.writestr(info, data, zipfile.ZIP_DEFLATED)
        return str(path)
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if isinstance(data, str):
                info.type, info.linkname, data = tarfile.SYMTYPE, data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return str(path)


@pytest.fixture
def png(tmp_path):
    return save(tmp_path / "draft.png").read_bytes()


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("base", [".", "photos"])
def test_an_archive_reads_like_its_folder(folder, gather, tmp_path, form, base):
    for seed, name in enumerate(["b.png", "day 2/犬.png", "__MACOSX/._b.png", "../masks/b.png"]):
        save(folder / name, picture(seed))
    (folder / "metadata.csv").write_text("file_name,text\nday 2/犬.png,sks asleep", encoding="utf-8")
    packed = shutil.make_archive(tmp_path / "upload", form, folder if base == "." else tmp_path, base)
    masks = {"mask_data_dir": str(tmp_path / "masks")}
    assert content(gather(instance_data_dir=packed, **masks)) == content(gather(**masks))


def test_names_from_macos_and_windows(gather, tmp_path, png):
    file = tmp_path / "a.zip"
    pack(file, [("img\\2_cafXX\\a.png", png)])
    file.write_bytes(file.read_bytes().replace(b"cafXX", "café".encode()))  # UTF-8, but not marked so
    (subject,) = gather(instance_data_dir=None, train_data_dir=str(file))
    assert (subject.prompt, subject.repeats) == ("café", 2)


def test_a_replaced_archive_is_unpacked_again(gather, tmp_path, png):
    for number in (1, 2):
        packed = pack(tmp_path / "a.zip", [(f"{index}.png", png) for index in range(number)])
        assert len(gather(instance_data_dir=packed)[0].photos) == number


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_what_is_refused_leaves_nothing_behind(gather, tmp_path, png, monkeypatch, name):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 4)
    monkeypatch.setattr(archives, "MAX_BYTES", 10**6)
    monkeypatch.setattr(archives, "ANY_RATIO_BELOW", 10**4)
    for members, message in [
        ([("../../../../escaped.png", png)], "points outside"),
        ([(str(tmp_path / "escaped.png"), png)], "points outside"),
        ([("link", str(tmp_path)), ("link/escaped.png", png)], "is a link"),
        ([("a.png", png)], "two files called"),
        ([(f"{number}.txt", b"") for number in range(4)], "more than 4 members"),
        ([("b.bmp", bytes(10**6))], "more than 1.0 MB"),
        ([("b.bmp", bytes(9 * 10**5))], "more than 100 times"),
    ]:
        with pytest.raises(BadInput, match=f"{name} .*{message}"):
            gather(instance_data_dir=pack(tmp_path / name, [("a.png", png), *members]))
    assert [path.name for path in tmp_path.rglob("*.png")] == ["draft.png"]


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz"])
def test_an_archive_that_is_cut_short_never_passes_for_a_smaller_one(gather, tmp_path, png, name):
    file = tmp_path / name
    pack(file, [("a.png", png), ("b.png", png)])
    whole = file.read_bytes()
    cuts = range(0, 2 * (512 + len(png)), 256) if name == "a.tar" else [0, len(whole) // 2, len(whole) - 4]
    for cut in cuts:
        file.write_bytes(whole[:cut])
        with pytest.raises(BadInput, match=f"{name} cannot be unpacked"):
            gather(instance_data_dir=str(file))


def test_a_huge_tar_header_is_not_read(gather, tmp_path, png):
    with pytest.raises(BadInput, match="impossible size"):
        gather(instance_data_dir=pack(tmp_path / "a.tgz", [("a" * 2**21, png)]))


def test_a_bad_photo_is_named_by_its_key_and_can_be_skipped(bucket, gather, tmp_path, png, caplog):  # noqa: F811
    store, members = open_store(bucket.url("in")), [("me/good.png", png), ("me/bad.png", png[:-40])]
    for key, data in members:
        store.write(key, data)
    pack(tmp_path / "a.zip", members)
    store.upload("a.zip", tmp_path / "a.zip")
    for location, bad in [("in/me", "in/me/bad.png"), ("in/a.zip", "in/a.zip/me/bad.png")]:
        with pytest.raises(BadInput, match=f"^{bucket.url(bad)} is damaged.*--skip_bad_photos"):
            gather(instance_data_dir=bucket.url(location))
        (subject,) = gather(instance_data_dir=bucket.url(location), skip_bad_photos=True)
        assert [photo.path.name for photo in subject.photos] == ["good.png"]
        assert f"Skipped: {bucket.url(bad)} is damaged" in caplog.text
    with pytest.raises(BadInput, match=r"b\.zip does not exist"):
        gather(instance_data_dir=bucket.url("in/b.zip"))
    with pytest.raises(BadInput, match="None of the photos"):
        gather(instance_data_dir=pack(tmp_path / "b.zip", members[1:]), skip_bad_photos=True)


def test_the_last_launcher_forgets_the_photos_and_keeps_what_is_not_uploaded(tmp_path, png):
    work = tmp_path / "work"
    job = {"pretrained_model_name_or_path": "model", "instance_prompt": "sks", "output_dir": str(tmp_path / "out")}
    packed = pack(tmp_path / "a.zip", [("a.png", png)])
    settings = Settings(**job, instance_data_dir=packed, work_dir=str(work), forget_photos=True)
    run, cache = work_folders(settings.work_dir, settings.output_dir)
    (run / "staged").write_text("weights")

    def left():
        return [path.name for path in work.rglob("*") if path.is_file() and path.stat().st_size]

    with pytest.raises(KeyError), forgetting(settings, staged=True):
        with forgetting(settings, staged=True):
            gather_subjects(settings, cache)
        assert "a.png" in left()
        raise KeyError
    assert left() == ["staged"]
    with pytest.raises(BadInput):  # as would a download that outlived its job
        gather_subjects(settings, cache)
    for staged in (False, True):
        with forgetting(settings, staged=staged):
            gather_subjects(settings, cache)
        assert left() == ([] if staged else ["staged"])
