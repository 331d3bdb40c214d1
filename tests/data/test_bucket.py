import pytest

from tests.data.pictures import picture, save
from tests.storage.buckets import bucket, s3_server  # noqa: F401
from trainer.base.errors import BadInput
from trainer.base.storage import open_store


def test_photos_captions_and_class_images_in_a_bucket(bucket, folder, gather):  # noqa: F811
    store = open_store(bucket.url("dog"))
    for seed, key in enumerate(["day 1/犬.png", "class/0.png", "out/samples/0.png", "__MACOSX/a.png"]):
        store.upload(key, save(folder / "draft.png", picture(seed)))
    store.write("day 1/犬.txt", b"a dog\r\n")
    job = {"output_dir": bucket.url("dog/out"), "with_prior_preservation": True, "class_prompt": "dog"}

    (subject,) = gather(**job, instance_data_dir=bucket.url("dog/"), class_data_dir=bucket.url("dog/class"))
    assert [(photo.path.name, photo.caption) for photo in subject.photos] == [("犬.png", "a dog")]
    assert [photo.path.name for photo in subject.class_photos] == ["0.png"]
    with pytest.raises(BadInput, match="no photos in s3://"):
        gather(instance_data_dir=bucket.url("cat"))
