import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpuguard._text import printable, without_secrets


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


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:SECRET@host/1.jpg", "https://host/1.jpg"),
        ("https://SECRET@host:80/1.jpg#token=SECRET", "https://host:80/1.jpg"),
        ("https://me:SEC@RET@host/1.jpg?to=a@b&s=SECRET", "https://host/1.jpg"),
        ("s3://key:SEC/RET@bucket/1.png", "s3://bucket/1.png"),
        ("zip://1.png::https://host/all.zip?SECRET", "zip://1.png::https://host/all.zip"),
        ("No such file: 'https://host/1.jpg?X-Amz-Signature=SECRET'", "No such file: 'https://host/1.jpg'"),
        ("https://host/my scan.jpg?v=1&sig=SECRET", "https://host/my scan.jpg"),
        ("Max retries exceeded with url: /1.jpg?s=SECRET (Caused", "Max retries exceeded with url: /1.jpg (Caused"),
        ("nonnumeric port: 'SECRET@host'", "nonnumeric port: 'host'"),
    ],
)
def test_a_url_loses_its_secrets(text, shown):
    assert without_secrets(text) == shown == without_secrets(shown)


def test_a_name_without_secrets_is_unchanged():
    for name in ["https://host:80/a@2x.png", "hf://datasets/a/b@main/1.json", "/data/me:you@home/a?b=1#c.png"]:
        assert without_secrets(name) == printable(name) == name
