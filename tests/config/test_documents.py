"""A config means the same however it was saved, or is refused with the cause."""

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from trainer.base.errors import BadInput
from trainer.config.documents import parse_yaml, read_json, read_yaml

TEXT = "# my job\ninstance_prompt: un café sks  \nseed:\xa03\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends(write, encoding, line_end):
    path = write("job.yaml", TEXT.replace("\n", line_end).encode(encoding))
    assert read_yaml(path) == {"instance_prompt": "un café sks", "seed": "3"}


def test_turkish_is_told_from_western(write):
    assert read_yaml(write("job.yaml", "prompt: sks kız çocuğu".encode("cp1254"))) == {"prompt": "sks kız çocuğu"}


def test_another_code_page_never_passes_in_silence(write, caplog):
    read_yaml(write("job.yaml", "prompt: kočka sks".encode("cp1250")))
    assert "read as Windows-1252, beginning 'prompt: koèka" in caplog.text
    for text, encoding in [("фотография собаки sks", "cp1251"), ("sksの犬、写真。", "shift_jis")]:
        with pytest.raises(BadInput, match="Save it as UTF-8"):
            read_yaml(write("job.yaml", f"prompt: {text}".encode(encoding)))


def test_merge_keys_yield_to_the_mappings_own():
    assert parse_yaml("- &a {x: 1, y: 1}\n- {y: 2, <<: *a}", "")[1] == {"x": "1", "y": "2"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "is empty"),
        ("```yaml\nseed: 1\n```", "Remove the ```"),
        ("seed: 1\nseed: 2", "line 2: seed is set a second time"),
        ("subjects:\n\t- a", "line 2: .* not tabs"),
        ("seed: 1\ninstance_prompt: a: b", "line 2: .* in quotes"),
        ("instance_prompt: [v] shoes", "in quotes"),
        ('output_dir: "C:\\Users\\me"', "single quotes"),
        ("instance_prompt: “a dog”", "curly quotes"),
        ("seed: 1\n---\nrank: 4", "2 documents"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00 a workbook", "not a text file"),
        ("{\\rtf1\\ansi seed: 1}", "rich text"),
        pytest.param("#" * (2**20 + 1), "larger than 1 MiB", id="large"),
        pytest.param("[" * 22 + "]" * 22, "20 levels", id="deep"),
        pytest.param("- " * 10_000, "20 levels", id="deeper than the stack"),
        pytest.param("&a [*a]", "20 levels", id="endless"),
        pytest.param(BOMB, "20,000 values", id="aliases"),
    ],
)
def test_yaml_that_is_refused(write, content, message):
    with pytest.raises(BadInput, match=message):
        read_yaml(write("job.yaml", content))


def test_json_may_have_comments_and_trailing_commas(write):
    assert read_json(write("ds.json", '\ufeff{\r\n\t// mine\r\n\t"a": {"b": 1e-4,},\r\n}')) == {"a": {"b": "0.0001"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1,\n"b": {', "line 2 is not JSON"),
        ('{"a": 1, "a": 2}', "a is set a second time"),
        ("{“a”: 1}", "curly quotes"),
        pytest.param("[" * 100_000, "20 levels", id="deep"),
    ],
)
def test_json_that_is_refused(write, content, message):
    with pytest.raises(BadInput, match=message):
        read_json(write("ds.json", content))


@examples(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.text("ab1:-[]{},&*!?|<#'\"\\\n\t ", max_size=20))
def test_any_text_is_plain_data_or_a_clear_error(text):
    try:
        assert isinstance(parse_yaml(text, "job.yaml"), dict | list | str | None)
    except BadInput as error:
        assert "job.yaml" in str(error)
