"""Captions as editors and spreadsheets save them."""

import cProfile
import unicodedata

import pytest

from tests.data.pictures import picture, save
from trainer.base.errors import BadInput
from trainer.data import captions as reading
from trainer.data.folders import Listing

CAPTION = 'un café, "sks"; 2'
CSV = 'file_name,text\nchien é.png,"un café, ""sks""; 2"\nsub/b.png,\n'
JSON = '{"file_name": "chien é.png", "text": "un café, \\"sks\\"; 2"}'


@pytest.fixture
def captions(folder, gather):
    save(folder / "chien é.png")
    save(folder / "sub/b.png", picture(1))

    def captions(name, content, **job):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [photo.caption for photo in gather(**job)[0].photos]

    return captions


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("name", "text"), [("chien é.txt", f" {CAPTION}\n\n"), ("metadata.csv", CSV)])
def test_encodings_and_line_ends(captions, name, text, encoding):
    assert captions(name, text.replace("\n", "\r\n").encode(encoding)) == [CAPTION, None]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_short_western_captions_are_not_taken_for_another_language(captions, encoding):
    punctuated = ["sks dog\u2019s toy", "sks — a dog", "naïve…", "…à la plage", "“é”", "£5", "€5", "20°C", "~{sks~}"]
    for text in [*punctuated, "José", "piñata", "café", "déjà vu", "Ñandú", "Straße", "São João", "œuf", "Škoda"]:
        for end in ("", "\r\n"):
            assert captions("chien é.txt", (text + end).encode(encoding)) == [text, None]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_is_read_from_five_characters_on(captions, encoding):
    assert captions("chien é.txt", "sks\r\n".encode(encoding)) == ["sks", None]
    with pytest.raises(BadInput, match="UTF-8"):
        captions("chien é.txt", "sks".encode(encoding))


@pytest.mark.parametrize("name", ["chien é.caption", "CHIEN É.TXT", "chien é.png.txt", "chien é.txt.txt"])
def test_side_files_by_any_of_their_names(captions, name):
    assert captions(unicodedata.normalize("NFD", name), CAPTION.replace(", ", ",\n")) == [CAPTION, None]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", 'sep=;\nFile Name;Caption;;\n;;;\nchien é.png;"un café, ""sks""; 2";;\n'),
        ("METADATA.CSV", 'My photos\n\nid\ttext\tfile_name\n1\t"un café, ""sks""; 2"\t.\\Chien é.PNG'),
        ("metadata.csv", 'file_name, text\nchien é.png, "un café,\n""sks""; 2" \nfile_name, text\n'),
        ("metadata.jsonl", f'\ufeff{JSON}\r\n\r\n{{"file_name": "sub\\\\b.png", "text": null}}\r\n'),
        ("metadata.jsonl", f'{JSON}\n{{"file_name": "sub/b.png", "text": NaN}}'),
        ("metadata.csv", CSV.replace("b.png,", "b.png,#N/A")),
        ("metadata.jsonl", "[\n" + JSON.replace('png", ', 'png",\n  ') + ",\n]"),
    ],
)
def test_tables_as_they_are_really_saved(captions, caplog, name, content):
    assert captions(name, content) == [CAPTION, None]
    assert caplog.messages == []


def test_the_caption_column_and_rows_with_no_photo(captions, caplog):
    table = "file_name,text,Long text\nsub/b.png,short,long\ngone.png,a,b\n"
    assert captions("metadata.csv", table, caption_column="Long text") == [None, "long"]
    assert "1 of its rows name no photo, such as 'gone.png' on line 3" in caplog.text
    with pytest.raises(BadInput, match=r"no column txt.* Did you mean text"):
        captions("metadata.csv", table, caption_column="txt")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", "file_name,text\nsub/b.png,a dog, running", "line 2: more cells than the header"),
        ("metadata.csv", "file_name,text,id\nsub/b.png,a dog, running,1", "line 2: more cells than the header"),
        ("metadata.csv", 'file_name,text\nsub/b.png,"a dog\nchien é.png,b', "line 2: a quotation mark is never closed"),
        ("metadata.csv", 'file_name,text\nsub/b.png,"a dog\nchien é.png,"b"', "line 2: a quotation mark is never"),
        ("metadata.csv", 'text;file_name\n"a dog;sub/b.png\n"b";chien é.png', "line 2: a quotation mark is never"),
        ("metadata.csv", 'file_name,text\n"sub/b.png","a dog\n"chien é.png","b"', "line 2: a quotation mark is never"),
        ("metadata.jsonl", f'{JSON}\n{{"file_name": "sub/b.png", "text": "a \\ud83d"}}', "line 2: .* half an emoji"),
        ("metadata.csv", "sub/b.png,a dog", "no header"),
        ("metadata.csv", "file_name,words\nsub/b.png,a dog", "--caption_column"),
        ("metadata.csv", "file_name,text\nb.png,a dog", "names no photo that exists"),
        ("metadata.csv", "file_name,text\nsub/b.png,a\nsub/b.png,b", "two captions that differ: .*line 2 and .*line 3"),
        ("metadata.jsonl", f"{JSON}\n{{'file_name': 'sub/b.png'}}", "line 2 is not a JSON object"),
        ("metadata.jsonl", '{"file_name": "sub/b.png", "text": ["a", "b"]}', "one piece of text"),
        pytest.param("sub/b.txt", "a " * 2**20, "larger than 1 MiB", id="large"),
    ],
)
def test_what_is_ambiguous_is_refused(captions, name, content, message):
    with pytest.raises(BadInput, match=message):
        captions(name, content)


@pytest.mark.parametrize("content", ["", "file_name,text", "file_name,text\nsub/b.png,"])
def test_a_table_without_captions_is_not_passed_over_in_silence(captions, caplog, content):
    assert captions("metadata.csv", content) == [None, None]
    assert "Skipped metadata.csv" in caplog.text


def test_the_caption_extension_chooses_among_side_files(captions, folder, caplog):
    (folder / "chien é.txt").write_text("notes")
    assert captions("chien é.TAGS", CAPTION, caption_extension="tags") == [CAPTION, None]
    assert "Skipped chien é.txt (--caption_extension" in caplog.text


def test_the_work_is_linear_in_the_number_of_tables(folder, monkeypatch):
    monkeypatch.setattr(reading, "read_text", lambda path, limit: f"file_name,text\na.png,{path.parent.name}")

    def calls(tables):
        pictures = [folder / str(number) / "a.png" for number in range(tables)]
        listing = Listing(folder, pictures, [path.with_name("metadata.csv") for path in pictures])
        with cProfile.Profile() as profile:
            found = reading.read_captions(listing, None)
        assert found == ({path: path.parent.name for path in pictures}, [])
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(200) < 11 * calls(20)
