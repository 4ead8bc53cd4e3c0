from hypothesis import example, given
from hypothesis import strategies as st

from gpuguard._text import printable


@given(st.text(st.characters(), max_size=90), st.integers(8, 40))
@example("a\n  hint     delete it", 40)
@example("caf\udce9.png", 40)
def test_any_text_becomes_one_short_printable_line(text, limit):
    shown = printable(text, limit)
    assert shown.isprintable() and len(shown) <= limit
    assert shown.encode().decode() == shown


def test_an_ordinary_name_is_unchanged():
    for name in ["img (1).png", r"C:\data\masks\0137.png", "données/画像.png"]:
        assert printable(name) == name


def test_a_long_path_keeps_both_ends():
    assert printable("masks/" + "a" * 200_000 + "/7.png", 19) == "masks/aa...aa/7.png"
    assert printable("m/\x1b[2J\r.png") == r"m/\x1b[2J\r.png"
