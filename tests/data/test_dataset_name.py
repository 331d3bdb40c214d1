import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.data.pictures import distance, picture, save
from tests.models.conftest import hub  # noqa: F401
from tests.models.hub import Handler
from trainer.base.errors import BadInput, Failure
from trainer.data import open_photo
from trainer.parsing import load_settings


@pytest.fixture
def dataset(gather, folder):
    return lambda name=str(folder), **job: gather(instance_data_dir=None, dataset_name=name, **job)[0].photos


def write_table(path, seeds):
    """As `datasets` stores a column of images."""
    images = [{"bytes": save(path, picture(seed), format="PNG").read_bytes(), "path": None} for seed in seeds]
    parquet.write_table(pa.table({"image": images, "Words": [f"photo {seed}" for seed in seeds]}), path)


def test_an_image_folder_gives_its_training_split_and_captions_only_when_asked(folder, dataset):
    save(folder / "train/a.png")
    save(folder / "test/b.png")
    (folder / "train/metadata.csv").write_text("file_name,text\na.png,a dog")
    assert [(photo.path.name, photo.caption) for photo in dataset()] == [("a.png", None)]
    assert dataset(caption_column="text")[0].caption == "a dog"


def test_parquet(folder, dataset):
    write_table(folder / "data/train-00000-of-00002.parquet", [0, 1])
    write_table(folder / "data/train-00001-of-00002.parquet", [2])
    write_table(folder / "data/test-00000-of-00001.parquet", [3])
    photos = dataset(caption_column="Words")
    assert [photo.caption for photo in photos] == ["photo 0", "photo 1", "photo 2"]
    assert all(distance(open_photo(photo.path), picture(seed)) == 0 for seed, photo in enumerate(photos))
    with pytest.raises(BadInput, match=r"no column photo\. Give --image_column: image, Words"):
        dataset(image_column="photo")
    with pytest.raises(BadInput, match="does not hold pictures"):
        dataset(image_column="Words")
    (folder / "data/train-00001-of-00002.parquet").write_bytes(b"PAR1")
    with pytest.raises(BadInput, match="is damaged"):
        dataset()


def test_configurations(folder, dataset):
    write_table(folder / "dog/train-0.parquet", [0, 1])
    write_table(folder / "pot/train-0.parquet", [2])
    assert len(dataset(dataset_config_name="dog")) == 2
    with pytest.raises(BadInput, match="Give --dataset_config_name: dog, pot"):
        dataset()
    with pytest.raises(BadInput, match="Did you mean dog"):
        dataset(dataset_config_name="dogs")


class Datasets(Handler):
    """The Hub serves a dataset as it does a model, under another prefix."""

    def parse_request(self):
        parsed = super().parse_request()
        self.path = self.path.replace("/api/datasets/", "/api/models/").removeprefix("/datasets")
        return parsed


def test_a_hub_dataset_is_fetched_once_and_then_works_offline(folder, dataset, hub, monkeypatch):  # noqa: F811
    hub.RequestHandlerClass = Datasets
    save(folder / "a.png")
    hub.add("someone/dogs", folder)
    assert [photo.path.name for photo in dataset("someone/dogs")] == ["a.png"]
    for name in ("someone/cats", "./no/such/folder"):
        with pytest.raises(BadInput, match="neither a folder nor a dataset"):
            dataset(name)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert len(dataset("someone/dogs")) == 1 and hub.downloads == ["a.png"]
    with pytest.raises(Failure, match="someone/birds is not a folder, and could not be fetched"):
        dataset("someone/birds")


def test_a_conditioning_column_holds_the_references(folder, dataset, gather, tmp_path):
    def cells(*seeds):
        return [{"bytes": save(tmp_path / "cell.png", picture(seed)).read_bytes()} for seed in seeds]

    table = {"output": cells(0, 1), "file_name": cells(2, 3), "instruction": ["relight", "darken"]}
    parquet.write_table(pa.table(table), folder / "train.parquet")
    flags = ["--image_column=output", "--cond_image_column=file_name", "--caption_column=instruction"]
    given = load_settings([*flags, "--dataset_name=d", "--pretrained_model_name_or_path=m", "--output_dir=o"])
    job = given.model_dump(include={"image_column", "reference_data_dir", "caption_column"})
    photos = dataset(**job)
    assert [photo.caption for photo in photos] == table["instruction"]
    for seed, photo in enumerate(photos):
        (reference,) = photo.references
        assert distance(open_photo(photo.path), picture(seed)) == 0
        assert distance(open_photo(reference.path), picture(seed + 2)) == 0

    for column, cause in {
        "before": "no column before",
        "instruction": "not hold pictures",
        "output": "for the photos",
    }.items():
        with pytest.raises(BadInput, match=cause):
            dataset(**job | {"reference_data_dir": [f"column:{column}"]})
    (folder / "train.parquet").unlink()
    save(folder / "a.png")
    with pytest.raises(BadInput, match="is not Parquet"):
        dataset(**job)
    with pytest.raises(BadInput, match="must come from --dataset_name"):
        gather(reference_data_dir=job["reference_data_dir"])
