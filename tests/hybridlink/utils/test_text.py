import io

import pytest

from hybridlink.errors import InputError
from hybridlink.utils.text import read_text, text_lines

SAMPLE = 1 << 20
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_one_sign_in_a_short_file_is_read_right(encoding):
    for sign in ["é", "€", "×", "’", "“q”", "½", "°", "ß", "–", "£", "œ", "no sign"]:
        for text in (f"question,answer\n{sign},1\n", f"question;answer\nQ;5{sign}", f'{{"question": "3 {sign} 4"}}'):
            assert read_text(io.BytesIO(text.encode(encoding)), "here") == text


@pytest.mark.parametrize("before", [SAMPLE - 4, SAMPLE, 2 * SAMPLE])
def test_utf8_is_read_right_however_late_its_first_sign_comes(before):
    text = "a" * before + "€× é"
    assert read_text(io.BytesIO(text.encode()), "here")[before:] == "€× é"


@pytest.mark.parametrize("text", ["", "A,\x1b[31mred\x1b[0m", "A,1\n\x1a", "<meta charset=windows-1252> é"])
def test_control_codes_and_a_quoted_declaration_change_nothing(text):
    assert read_text(io.BytesIO(text.encode()), "here") == text


def test_line_ends_become_line_feeds():
    assert list(text_lines(io.BytesIO(b"a\r\nb\rc\r"), "here")) == ["a\n", "b\n", "c\n"]


def test_a_large_file_is_read_as_it_is_needed():
    lines = text_lines(stream := io.BytesIO(b"a" * 3 * SAMPLE), "here")
    assert next(lines).startswith("a")
    assert stream.tell() <= SAMPLE


@pytest.mark.parametrize(
    ("word", "encoding", "damage"),
    [
        ("cafe", "ascii", b"\xe9,"),
        ("café", "utf-8", b"\xe9,"),
        ("café", "cp1252", b"\x81"),
        ("café", "utf-16", b"\0\xdc"),
    ],
)
def test_damage_further_on_is_named_by_its_line(word, encoding, damage):
    with pytest.raises(InputError, match=r"here, line 20001: not text in .*save the file as UTF-8"):
        read_text(io.BytesIO(f"{word:60}\n".encode(encoding) * 20_000 + damage), "here")
