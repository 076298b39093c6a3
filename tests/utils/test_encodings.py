"""Class names are read correctly from tables and zip archives in any common encoding, case or whitespace."""

import struct
import tempfile
import zipfile
import zlib
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.helpers import encode_image, make_noise_image, write_class_directories, write_file
from wastebench import WastebenchError
from wastebench.datasets.image_files import open_archive_members
from wastebench.ingest.resolver import resolve_dataset
from wastebench.utils.tables import read_table, read_text

RUSSIAN, CHINESE, JAPANESE = ["бумага", "пластик", "стекло"], ["塑料", "玻璃", "纸板"], ["ガラス", "ソース", "段ボール"]
GERMAN = ["Glas", "Grünabfall", "Restmüll"]


@pytest.mark.parametrize("ascii_row_count", [0, 20_000])
@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1251", RUSSIAN),
        ("gb18030", CHINESE),
        ("gb18030", ["玻璃"]),
        ("cp932", JAPANESE),
        ("cp949", ["유리", "종이", "플라스틱"]),
        ("cp1250", ["szkło", "śmieci", "odpady żywności"]),
        ("cp1252", GERMAN),
        ("cp1252", ["papier mâché"]),
        ("cp1252", ["orgánico", "pañal", "poliéster"]),
    ],
)
def test_a_code_page_is_detected_and_printed(encoding, labels, ascii_row_count, tmp_path, capsys):
    expected = ["glass"] * ascii_row_count + labels * 20
    text = "path,label\n" + "".join(f"images/IMG_{index:05}.jpg,{label}\n" for index, label in enumerate(expected))
    assert read_table(write_file(tmp_path / "t.csv", text.encode(encoding)), ["path"]).columns["label"] == expected
    message = capsys.readouterr().err
    assert f"t.csv: detected the encoding {encoding} (" in message
    assert labels[-1] in message


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
@example("%PDF-1.4,a\n", "utf-8")
@example("a\x1b$Bb\x1b(B", "utf-8")
@example("# coding: cp1251\né", "utf-8")
@example("玻璃", "utf-16")
def test_unicode_text_is_read_exactly(text, encoding):
    with tempfile.TemporaryDirectory() as directory:
        assert read_text(write_file(Path(directory, "t.csv"), text.encode(encoding))) == text


@pytest.mark.parametrize(
    "data", [encode_image(make_noise_image(0)), b"\xef\xbb\xbfpath,label\na,caf\xe9\n", b"\xff\xfea\0b"]
)
def test_binary_or_corrupt_text_is_rejected(data, tmp_path):
    with pytest.raises(WastebenchError, match="not a text file"):
        read_text(write_file(tmp_path / "t.csv", data))


def write_zip(file, raw_names, flag_bits=0, extra=b""):
    """Write entries whose names are exactly `raw_names`, which `zipfile` would otherwise encode itself."""

    class RawNameInfo(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return raw_names[int(self.filename)], flag_bits

    with zipfile.ZipFile(file, "w") as archive:
        for index in range(len(raw_names)):
            info = RawNameInfo(str(index))
            info.extra = extra
            archive.writestr(info, encode_image(make_noise_image(index)))
    return file


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [("cp866", RUSSIAN), ("gb18030", CHINESE), ("cp932", JAPANESE), ("cp437", GERMAN), ("utf-8", CHINESE)],
)
def test_zip_entry_names_without_the_utf8_flag_are_decoded(encoding, labels, tmp_path, capsys):
    names = [f"data/{label}/{index}.png".encode(encoding) for label in labels for index in range(5)]
    assert resolve_dataset(write_zip(tmp_path / "d.zip", names)).manifest.class_names == tuple(sorted(labels))
    assert ("entry names: detected the encoding" in capsys.readouterr().err) == (encoding != "utf-8")


def test_the_unicode_path_extra_field_takes_precedence(tmp_path):
    raw_name, name = b"\x87\x94p/0.png", "çöp şişe/0.png"
    extra = struct.pack("<HHBL", 0x7075, 5 + len(name.encode()), 1, zlib.crc32(raw_name)) + name.encode()
    with open_archive_members(write_zip(tmp_path / "d.zip", [raw_name], extra=extra)) as members:
        assert [member.name for member in members] == [name]


def test_a_zip_with_the_utf8_flag_and_other_bytes_is_rejected(tmp_path):
    with pytest.raises(WastebenchError, match=r"d\.zip has entry names that are not valid.*Unpack it"):
        resolve_dataset(write_zip(tmp_path / "d.zip", ["玻璃/0.png".encode("gbk")], flag_bits=0x800))


def test_merged_class_names_are_printed(tmp_path, capsys):
    write_class_directories(tmp_path / "d", {"train/PET": 6, "test/pet": 2, "train/glass": 6, "test/glass": 2})
    for _ in range(2):  # the second call reads the cached dataset
        assert resolve_dataset(tmp_path / "d").manifest.class_names == ("PET", "glass")
        assert "read 'pet' (2 images) as 'PET'" in capsys.readouterr().err


@pytest.mark.parametrize("separator", ["\n", " \r\n", "\t", "\x1b", "\u2028"])
def test_a_control_character_in_a_class_name_becomes_a_space(separator, tmp_path, capsys):
    files = write_class_directories(tmp_path / "d", {"images": 12})
    rows = [f'images/{file.name},"{("glass", f"paper{separator}cup")[index % 2]}"' for index, file in enumerate(files)]
    table = write_file(tmp_path / "d/labels.csv", "\n".join(["path,label", *rows]).encode())
    assert resolve_dataset(table).manifest.class_names == ("glass", "paper cup")
    assert "(6 images) as 'paper cup'" in capsys.readouterr().err
