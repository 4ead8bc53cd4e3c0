"""The error of a failed read is shown without the sample's text, and with all that helps to find the fault."""

import json
import traceback

import pytest
import torch
from PIL import Image

import gpuguard

NOTE = 'The patient\'s result was SECRET, as "feared".\nA second visit is due.'


class Notes(torch.utils.data.Dataset):
    def __init__(self, read, size=40, bad=(7,)):
        self.read, self.size, self.bad = read, size, bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.read(NOTE) if index in self.bad else 0


def refuse(text):
    raise ValueError(f"cannot parse {text} at all")


def refuse_a_field(text):
    row, text = {"message": text}, None
    raise ValueError(f"cannot parse {row['message']}")


def refuse_a_row(text):
    raise ValueError(f"cannot parse { {'note': text} }")


def refuse_a_word(text):
    raise ValueError(f"no token for {text.split()[4]}")


def refuse_the_start(text):
    message = "{} is too long".format(text[:40].replace("e", "E"))
    raise ValueError(message)


def pass_on(text):
    try:
        float(text)
    except ValueError as error:
        raise OSError(f"row 7 of data/notes.csv: {error}") from error


def pass_on_a_word(text):
    try:
        refuse_a_word(text)
    except ValueError as error:
        raise OSError(f"cannot read it: {error}") from error


def retry(text):
    for _ in range(2):
        try:
            return float(text)
        except ValueError as error:
            last = error
    raise OSError(f"gave up: {last}")


def miss_a_folder(text):
    raise FileNotFoundError(f"no clip at {'/'.join(['clips', '017'])} for {text.split()[4]}")


def refuse_a_shape(text):
    image = torch.zeros(4, 5)
    raise TypeError(f"cannot use {type(image)} of {image.shape} and {image.dtype}")


def reword(text):
    try:
        float(text)
    except ValueError as error:
        raise OSError("no number") from error


@pytest.mark.parametrize(
    "read",
    [
        float,
        lambda text: int(text * 9),
        lambda text: int(text.encode()),
        lambda text: {}[text.split()[4].strip(",")],
        lambda text: [].index(text) and 0,
        refuse,
        refuse_a_field,
        refuse_a_row,
        refuse_a_word,
        refuse_the_start,
        pass_on,
        pass_on_a_word,
        retry,
        miss_a_folder,
        reword,
    ],
)
def test_no_text_of_a_sample_is_shown(read, caplog):
    report = gpuguard.audit(Notes(read))
    for training in (True, False):
        list(gpuguard.skip_bad(Notes(read), training=training))
    with pytest.raises(RuntimeError) as raised:
        gpuguard.skip_bad(Notes(read, bad=range(40)), training=True)[0]
    texts = [str(report), repr(report.bad), *traceback.format_exception(raised.value), repr(gpuguard.findings())]
    assert len(caplog.messages) == 3
    assert [text for text in texts + caplog.messages if "SECRET" in text] == []


def test_a_key_function_that_quotes_the_sample():
    report = gpuguard.audit([{"label": "1"}, {"label": NOTE}], 2, key=lambda row: int(row["label"]))
    assert report.bad[0].error == "ValueError: invalid literal for int() with base 10: '...'"


def test_what_the_code_spells_out_is_still_shown():
    for read, error in [
        (refuse_a_word, "ValueError: no token for ..."),
        (pass_on, "OSError: row 7 of data/notes.csv: could not convert string to float: '...'"),
        (retry, "OSError: gave up: could not convert string to float: '...'"),
        (miss_a_folder, "FileNotFoundError: no clip at clips/017 for ..."),
        (refuse_a_shape, "TypeError: cannot use <class 'torch.Tensor'> of torch.Size([4, 5]) and torch.float32"),
    ]:
        assert gpuguard.audit(Notes(read)).bad[0].error == error


def test_files_fields_types_and_shapes_are_still_named(tmp_path):
    (broken := tmp_path / "my photo of a cat.jpg").write_bytes(b"no image")
    for read in [
        lambda _: Image.open(broken),
        lambda _: (tmp_path / "no such folder" / "a b").read_bytes(),
        lambda _: {}["boxes"],
        lambda _: None.shape,
        lambda _: 1 < None,
        lambda _: torch.zeros(5).view(-1, 3),
        lambda _: b"\xff".decode(),
        json.loads,
    ]:
        with pytest.raises(Exception, match=r".") as raised:
            read(NOTE)
        assert gpuguard.audit(Notes(read)).bad[0].error == f"{raised.typename}: {raised.value}"
