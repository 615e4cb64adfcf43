import base64
import html.parser
import io
import json

import numpy as np
import pytest
import soundfile

from tests.support.corpora import module, noise, write_split, write_tsv
from tests.support.jobs import command, ids_of
from tests.support.tools import check, inspect


def test_each_planted_fault_is_found_and_can_be_excluded(tmp_path):
    root = tmp_path / "corpus"
    rows, dev = write_split(root, "train", [2] * 10), write_split(root, "dev", [1, 2])
    (root / "train_1.wav").write_text("not audio")
    rows[2]["n_frames"] = 400
    soundfile.write(root / "train_3.wav", noise(16000), 8000)
    soundfile.write(root / "train_4.wav", np.zeros(32000), 16000)
    soundfile.write(root / "train_5.wav", (noise(32000) / 4000).clip(-1, 1), 16000)
    rows[6]["tgt_text"], rows[7]["tgt_text"], rows[8]["tgt_text"] = " ", "long " * 30, "a" * 30
    write_tsv(root / "train.tsv", [*rows, rows[9]])
    write_tsv(root / "dev.tsv", [dev[0], dev[1] | {"audio": "train_0.wav"}])

    summary, errors = check(module(root, val="dev", targets="ctc", loader={"num_workers": 2}), tmp_path / "out")
    found = {
        (finding["id"], finding["kind"])
        for finding in json.loads((tmp_path / "out/report.json").read_text())["findings"]
    }
    kinds = [
        "unreadable",
        "wrong length",
        "wrong rate",
        "silent",
        "clipped",
        "empty text",
        "characters per second",
        "too short for CTC",
        "repeated id",
    ]
    expected = {(f"train{n}", kind) for n, kind in enumerate(kinds, start=1)}
    assert found == expected | {("train7", "too short for CTC"), ("train0", "shared audio"), (None, "shared speakers")}
    assert errors == 8 and "13 rows: 8 errors" in summary

    write_tsv(root / "train.tsv", rows)
    data = module(root, val="dev", filter={"exclude": tmp_path / "out/exclude.txt"})
    assert sorted(ids_of(data.train_dataloader())) == ["train3", "train5"]
    assert sorted(ids_of(data.val_dataloader())) == ["dev0", "dev1"]


def test_real_speech_has_no_error(reference, tmp_path):
    summary, errors = check(
        module(reference / "prompts", train="train_fr,train_ru", val="dev_fr", cache_dir=tmp_path), tmp_path
    )
    assert errors == 0 and "190 rows" in summary, summary


@pytest.mark.long
def test_the_command_exits_non_zero_on_errors(tmp_path):
    write_split(tmp_path, "a", [1, 1])
    (tmp_path / "a_1.wav").unlink()
    result = command("check", "data.train=a")
    assert (
        result.returncode == 1
        and "no such file" in result.stdout
        and (tmp_path / "check/exclude.txt").read_text() == "train\ta\ta1\n"
    )


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("on_device", [False, True])
def test_the_page_stands_alone_and_transcripts_stay_text(tmp_path, on_device):
    text = '<script>alert("x")</script> & <img src=x>'
    write_split(tmp_path / "corpus", "train", [36], language="<b>", texts=[text])
    inspect(module(tmp_path / "corpus", features_on_device=on_device), tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    sources = {tag: attributes["src"] for tag, attributes in page.tags if "src" in attributes}
    assert text in page.text and "0.010" in page.text and not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    assert sources["img"].startswith("data:image/png") and len([tag for tag, _ in page.tags if tag == "img"]) == 1
    played = soundfile.read(io.BytesIO(base64.b64decode(sources["audio"].split(",")[1])), dtype="int16")[0]
    assert played[:1000].tolist() == noise(36 * 16000 + 240)[:1000].tolist()
