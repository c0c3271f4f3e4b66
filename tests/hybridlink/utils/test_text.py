import io

import pytest

from hybridlink.errors import InputError
from hybridlink.utils.text import read_text, text_pieces

BLOCK = 1 << 16
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_one_sign_in_a_short_file_is_read_right(encoding):
    for sign in ["é", "€", "×", "’", "“q”", "½", "°", "ß", "–", "£", "œ", "no sign"]:
        for text in (f"question,answer\n{sign},1\n", f"question;answer\nQ;5{sign}", f'{{"question": "3 {sign} 4"}}'):
            assert read_text(io.BytesIO(text.encode(encoding)), "here") == text


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("before", [BLOCK - 1, 2 * BLOCK - 1, 10 * BLOCK])
def test_a_late_first_sign_is_read_right_even_across_blocks(encoding, before):
    text = ("Plain \x1b[0m" + " text" * before)[:before] + "€ × é"
    assert read_text(io.BytesIO(text.encode(encoding)), "here") == text


def test_line_ends_become_line_feeds_even_across_blocks():
    start = "a" * (BLOCK - 1)
    assert read_text(io.BytesIO(f"{start}\r\nb\rc\r".encode()), "here") == f"{start}\nb\nc\n"


@pytest.mark.parametrize("start", ["a", "é"])
def test_a_large_file_is_read_as_it_is_needed(start):
    stream = io.BytesIO(start.encode() + b"a" * 20 * BLOCK)
    assert next(text_pieces(stream, "here")).startswith(start)
    assert stream.tell() <= 2 * BLOCK


@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\xe9,"), ("cp1252", b"\x81"), ("utf-16", b"\0\xdc")])
def test_damage_further_on_is_named_by_its_line(encoding, damage):
    with pytest.raises(InputError, match=f"here, line {BLOCK + 1}: not text"):
        read_text(io.BytesIO(("café\n" * BLOCK).encode(encoding) + damage), "here")
