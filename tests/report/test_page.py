import ast
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

from trainer.report.charts import chart
from trainer.report.sheet import contact_sheet
from trainer.report.usage import loading_code

from .acting import attempt, show, take_steps

HOSTILE = 'sks </pre><script>alert(1)</script> "dog\'s" ``` $(toy) {{ 7 * 7 }} 犬'


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_data(self, data):
        if self.elements:
            self.elements[-1]["text"] += data

    def texts(self, tag):
        return [each["text"].strip() for each in self.elements if each["tag"] == tag]


def page_of(job):
    return Parsed(Path(job.settings.output_dir, "report.html").read_text())


def test_users_text_stays_text_in_the_page_the_card_and_the_lines_to_paste(paper_job, tmp_path):
    output = tmp_path / "it's <b>here"
    job = paper_job(HOSTILE, output_dir=str(output), validation_prompt=(HOSTILE,), rank=4)
    with attempt(job, state="finished") as reporter:
        show(reporter, 1, HOSTILE, subject_fidelity=0.5)
        reporter.finish([])

    page = page_of(job)
    assert not page.texts("script")
    assert HOSTILE in page.texts("h3")
    assert all(each["src"].startswith("data:") for each in page.elements if "src" in each)
    assert not any("href" in each for each in page.elements)
    export, sample, code = page.texts("pre")
    assert shlex.split(export)[:3] == ["dreamfleet", "export", f"{output}/checkpoint-1"]
    assert shlex.split(sample) == ["dreamfleet", "sample", str(output), "--prompt", HOSTILE]
    assert {HOSTILE, str(output)} <= {node.value for node in ast.walk(ast.parse(code)) if type(node) is ast.Constant}

    card = ModelCard.load(output / "README.md")
    rendered = Parsed(MarkdownIt().render(card.text))
    assert card.data["instance_prompt"] == HOSTILE
    assert HOSTILE in rendered.texts("code")
    assert not rendered.texts("script")


def test_the_page_follows_the_run(paper_job):
    job = paper_job()
    with attempt(job) as reporter:
        assert "running" in page_of(job).texts("span")[0]
        take_steps(reporter, 1, 10)
        reporter.sync()
        facts = dict(zip(page_of(job).texts("dt"), page_of(job).texts("dd"), strict=True))
        assert (facts["Step"], facts["Training time"], facts["Time left"]) == ("10 of 40", "20 s", "1 min 00 s")
    assert "stopped" in page_of(job).texts("span")[0]


@pytest.mark.parametrize(("prior", "remedy"), [(False, "Prior preservation"), (True, "--prior_loss_weight")])
def test_overfitting_and_drift_are_warned_of_once_in_the_log_and_on_the_page(paper_job, caplog, prior, remedy):
    job = paper_job(with_prior_preservation=prior, class_prompt="a toy", class_data_dir="toys")
    with attempt(job) as reporter:
        for step, (variety, drift) in enumerate([(0.4, 0.3), (0.3, 0.3), (0.05, 0.3), (0.04, 0.7), (0.03, 0.8)]):
            show(reporter, step, subject_fidelity=step / 5, variety=variety, photo_variety=0.2, class_drift=drift)
    overfitted, drifted = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert overfitted.startswith("Step 2 looks overfitted")
    assert drifted.startswith("At step 3") and remedy in drifted
    page = page_of(job)
    assert "Best so far: step 1" in page.texts("h2")
    assert any(text.startswith("Prompt fidelity was not scored") for text in page.texts("p"))
    assert len([each for each in page.elements if each.get("class") == "warning"]) == 2


def test_a_long_run_shows_some_previews_among_them_the_first_the_last_and_the_best(paper_job):
    job = paper_job()
    with attempt(job) as reporter:
        for step in range(24):
            show(reporter, step, subject_fidelity=0.9 if step == 1 else 0.5)
    steps = {int(each["alt"][5:-8]) for each in page_of(job).elements if each.get("alt", "").startswith("Step")}
    assert len(steps) == 13
    assert {0, 1, 23} <= steps


@pytest.mark.parametrize(
    ("base_card", "licence"),
    [
        (b"\xef\xbb\xbf---\r\nlicense: other\r\nlicense_name: maker-non-commercial\r\n---\r\n", "maker-non-commercial"),
        (b"---\nlicense: apache-2.0\n---\n", "apache-2.0"),
        (b"---\n[: not yaml\n---\n", "do not name one"),
        (None, "do not name one"),
    ],
)
def test_the_card_passes_on_the_base_models_licence(paper_job, base_card, licence):
    job = paper_job()
    if base_card:
        job.model.path.mkdir()
        (job.model.path / "README.md").write_bytes(base_card)
    with attempt(job) as reporter:
        reporter.finish([])
    card = ModelCard.load(Path(job.settings.output_dir, "README.md"))
    assert card.data.base_model == "maker/base"
    assert licence in re.split("## Licence", card.text)[1]
    assert (card.data.license_name or card.data.license or "do not name one") == licence


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1), st.booleans())
def test_any_values_stay_inside_the_chart(values, noisy):
    drawn = chart("", "", {"": list(enumerate(values, 1))}, len(values), noisy=noisy)
    assert all(0 <= x <= 100 and 0 <= y <= 100 for x, y in drawn.lines[0].points)
    assert 2 <= len(drawn.y_ticks) <= 7


def test_a_point_lies_on_the_ticks_of_its_step_and_value():
    drawn = chart("", "", {"": [(0, 0.0), (100, 0.3), (200, 0.4)]}, 400)
    x, y = drawn.lines[0].points[1]
    assert (dict(drawn.x_ticks)[x], dict(drawn.y_ticks)[y]) == ("100", "0.3")


def test_a_contact_sheet_enlarges_small_pictures_without_blur():
    picture = Image.new("RGB", (32, 32), "blue")
    picture.putpixel((16, 16), (255, 0, 0))
    sheet = contact_sheet({"long " * 99: [picture] * 3, "none": [], "wide": [Image.new("L", (900, 300))]})
    assert {colour: count for count, colour in sheet.getcolors(2**24)}[255, 0, 0] == 3 * 5 * 5


def test_what_diffusers_cannot_load_in_place_is_fetched_first(paper_job):
    job = paper_job(source="s3://models/my flux", rank=4, base_pipeline="maker/base")
    result, base, *code = loading_code(job, "s3://runs/toy").splitlines()
    assert result == "# First: aws s3 sync s3://runs/toy result --exclude 'checkpoint-*'"
    assert base == "# First: dreamfleet fetch 's3://models/my flux' base --base_pipeline=maker/base"
    assert not any("s3://" in line for line in code)
