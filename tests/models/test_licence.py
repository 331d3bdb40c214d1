import logging
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.harness import job_for
from tests.models.stock import exported, opened, pipeline, state
from trainer import cli
from trainer.models.licence import licence_of

APACHE = b"\n                  Apache License\n            Version 2.0, January 2004\n"
RAIL = b"\xef\xbb\xbfCopyright (c) 2022 Someone\r\n\r\n## Open \x1bRAIL-M\r\ndated August\r\n"


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"README.md": b"---\nlicense: mit\n---\n", "LICENSE": APACHE}, "mit"),
        ({"README.md": b"---\nlicense: other\n---\n", "LICENSE.md": RAIL}, "Open RAIL-M (see LICENSE.md)"),
        ({"README.md": b"A model.", "LICENSE": APACHE}, "Apache License (see LICENSE)"),
        ({"LICENSE": b""}, None),
    ],
)
def test_planning_names_the_licence_of_a_folder(miniature, settings, tmp_path, caplog, files, named):
    folder = shutil.copytree(miniature("flux"), tmp_path / "model")
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with caplog.at_level(logging.INFO, "trainer"):
        job_for(**settings(pretrained_model_name_or_path=str(folder)))
    assert [line.partition(": ")[2] for line in caplog.messages if "licence" in line] == ([named] if named else [])


def test_a_single_file_has_the_licence_in_its_header_and_keeps_it_when_fetched(miniature, tmp_path):
    base, file = shutil.copytree(miniature("sd"), tmp_path / "base"), tmp_path / "tuned.safetensors"
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    trained = {name: tensor for name, tensor in state(pipeline(base)).items() if name.startswith("unet.")}
    exported(base, trained, tmp_path / "out", export_single_file=True)
    save_file(load_file(tmp_path / "out/model.safetensors"), file, {"modelspec.license": "CC-BY-NC-4.0"})
    assert licence_of(opened(file, tmp_path, weights=False, base_pipeline=base), None, tmp_path) == "CC-BY-NC-4.0"

    options = ["--base_pipeline", str(base), "--work_dir", str(tmp_path)]
    assert cli.main(["fetch", str(file), str(tmp_path / "copy"), *options]) == 0
    assert licence_of(opened(tmp_path / "copy", tmp_path), None, tmp_path) == "CC-BY-NC-4.0 (see LICENSE)"
