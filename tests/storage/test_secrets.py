"""Credentials reach only their own server, and no id, checkpoint, report, log or error."""

import base64
import dataclasses
import json
import pickle
import traceback

import aiohttp
import fsspec
import pytest
import torch

from speech_datamodule import (
    AudioDataModule,
    DataError,
    Noise,
    Remote,
    Source,
    SpeechToTextDataModule,
    Task,
    TaskDataModule,
    compose_datamodule,
)
from speech_datamodule.cli import commands
from speech_datamodule.storage.remote import RemoteFiles, remote_of
from speech_datamodule.util.urls import safe_to_show, without_signature
from tests.lightning.test_settings import RunsCode
from tests.support.corpora import module, open_state, varied, write_split
from tests.support.jobs import Recorder, trainer
from tests.support.remote_data import put, table_of, wav
from tests.support.servers import Handler, serving

HERE = {"loader": {"num_workers": 0}}
HEADER = {"storage_options": {"headers": {"X-Api-Key": "hunter2"}}}


class Listening(Handler):
    """Notes all that it is sent, takes any query, and sends /away/ on to `server.elsewhere`."""

    def do_GET(self):
        self.server.heard.append(f"{self.path}\n{self.headers}")
        self.path = self.path.partition("?")[0]
        if self.path.startswith("/away/"):
            self.send_whole(b"", {"Location": self.server.elsewhere + self.path.removeprefix("/away")}, 302)
        else:
            super().do_GET()

    do_HEAD = do_GET


@pytest.fixture
def servers(tmp_path):
    for level, name in enumerate("abcdefgh"):
        put(tmp_path / f"{name}.wav", wav(level + 1))
    with serving(tmp_path, Listening, heard=[]) as other, serving(tmp_path, Listening, heard=[]) as own:
        own.elsewhere = other.url
        yield own, other


def ids(data):
    return sorted(name for batch in data.train_dataloader() for name in batch.ids)


def refusal(make):
    with pytest.raises(DataError) as caught:
        make()
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"headers": {"Authorization": "Bearer hunter2"}},
        lambda: {"http": {"headers": {"X-Api-Key": "hunter2"}}},
        lambda: {"client_kwargs": {"headers": {"Private-Token": "hunter2"}}},
        lambda: {"client_kwargs": {"auth": aiohttp.BasicAuth("me", "hunter2")}},
        lambda: {"client_kwargs": {"cookies": {"session": "hunter2"}}},
        lambda: {"params": {"key": "hunter2"}},
    ],
)
def test_neither_a_row_nor_a_redirect_takes_credentials_to_another_server(tmp_path, servers, options):
    own, other = servers
    put(tmp_path / "m.tsv", table_of("a.wav", f"{other.url}/b.wav", "away/c.wav"))
    data = AudioDataModule(root=own.url, train="away/m.tsv", remote={"storage_options": options()}, **HERE)
    assert ids(data) == ["u0", "u1", "u2"]
    forms = ("hunter2", base64.b64encode(b"me:hunter2").decode())
    assert all(any(form in request for form in forms) for request in own.heard)
    assert {"/m.tsv", "/b.wav", "/c.wav"} <= {path for _, path in other.asked}
    assert not any(form in request for form in forms for request in other.heard)


def test_workers_keep_to_that_too(tmp_path, servers):
    own, other = servers
    put(tmp_path / "m.tsv", table_of("a.wav", "away/b.wav"))
    data = AudioDataModule(root=own.url, train="m.tsv", remote=HEADER, loader={"num_workers": 1})
    data.setup("fit")
    own.heard.clear()
    assert ids(data) == ["u0", "u1"]
    assert {"hunter2" in request for request in own.heard} == {True} and "hunter2" not in "".join(other.heard)


def test_credentials_whose_server_is_in_doubt_are_refused_until_it_is_named(tmp_path, servers):
    own, other = servers
    put(tmp_path / "m.tsv", table_of(f"{own.url}/a.wav", f"{other.url}/b.wav"))
    two = {"root": own.url, "augment": Noise(manifest=f"{other.url}/m.tsv")}
    for settings in ({}, two):
        said = refusal(lambda: ids(AudioDataModule(train="m.tsv", remote=HEADER, **settings, **HERE)))  # noqa: B023
        assert "data.remote.credentials_for=[http://127.0.0.1:" in said and "hunter2" not in said
    assert own.heard == other.heard == []
    overrides = ["+data.remote.storage_options.headers.X-Key=hunter2", f"data.remote.credentials_for=[{own.url}/a]"]
    assert len(ids(compose_datamodule("data=audio", "data.train=m.tsv", "data.loader.num_workers=0", *overrides))) == 2
    assert "hunter2" in own.heard[0] and "hunter2" not in "".join(other.heard)
    named = {"storage_options": {"headers": {"User-Agent": "mine"}}}
    assert len(ids(AudioDataModule(train="m.tsv", remote=named, **HERE))) == 2 and "mine" in other.heard[-1]
    other.failures = [401] * 9
    data = AudioDataModule(root=own.url, train="m.tsv", remote=HEADER, **HERE)
    assert f"If your credentials are for {other.url} too" in refusal(lambda: ids(data))


def test_a_checkpoints_credentials_do_not_go_to_the_root_that_it_names(tmp_path, servers):
    own, other = servers
    put(tmp_path / "m.tsv", table_of("a.wav"))
    ids(data := AudioDataModule(root=other.url, train="m.tsv", **HERE))
    torch.save(data.state_dict(), tmp_path / "a.ckpt")
    assert ids(AudioDataModule.from_checkpoint(f"{own.url}/a.ckpt", remote=HEADER, **HERE)) == ["u0"]
    assert "hunter2" in own.heard[0] and "hunter2" not in "".join(other.heard)
    ids(AudioDataModule.from_checkpoint(tmp_path / "a.ckpt", remote=HEADER, **HERE))
    assert "hunter2" in other.heard[-1]


@pytest.mark.parametrize(
    ("root", "elsewhere", "secret"),
    [
        ("sftp://127.0.0.1:1/a", "sftp://127.0.0.1:2/a", "password"),
        ("ftp://127.0.0.1:1/a", "ftp://127.0.0.1:2/a", "password"),
        ("hf://datasets/a/b", "gs://bucket/a", "token"),
    ],
)
def test_other_protocols_keep_their_credentials_too(tmp_path, monkeypatch, root, elsewhere, secret):
    # No client is made: the options that it would get stand in for it.
    monkeypatch.setattr(fsspec, "filesystem", lambda protocol, **options: options)
    remote = remote_of({"root": root, "remote": {"storage_options": {secret: "hunter2", "timeout": 5}}})
    files = RemoteFiles(remote, tmp_path)
    with files.request(root) as (own, _), files.request(elsewhere) as (other, _):
        assert own[secret] == "hunter2" and secret not in other and other["timeout"] == 5


def test_the_signature_of_a_relative_file_in_an_option_is_sent_and_not_saved(tmp_path, servers):
    own = servers[0]
    put(tmp_path / "m.tsv", table_of("a.wav"))
    ids(data := AudioDataModule(root=own.url, train="m.tsv", augment=Noise(manifest="m.tsv?sig=hunter2"), **HERE))
    assert "/m.tsv?sig=hunter2" in "".join(own.heard) and "hunter2" not in f"{data.state_dict()} {data.hparams}"


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


MANIFESTS = {
    "nemo.json": lambda urls: json_lines({"audio_filepath": url, "again": url} for url in urls),
    "document.json": lambda urls: json.dumps([{"audio": url, "again": {"at": url}} for url in urls]),
    "ids.tsv": lambda urls: "id\taudio\tagain\n" + "".join(f"{url}\t{url}\t{url}\n" for url in urls),
    "metadata.csv": lambda urls: "file_name,again\n" + "".join(f"{url},{url}\n" for url in urls),
    "list.txt": "\n".join,
}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, "{url}/{name}.wav?X-Sig=a/{key}.{name}") for name in MANIFESTS),
        ("nemo.json", "{name}.wav?sig={key}.b"),
        ("list.txt", "{login}/{name}.wav"),
    ],
)
def test_signed_rows_have_the_same_ids_and_parts_and_resume_after_renewal(tmp_path, servers, name, form):
    url = servers[0].url

    def signed(key):
        login = url.replace("://", f"://me:{key}@")
        put(tmp_path / name, MANIFESTS[name]([form.format(url=url, login=login, name=n, key=key) for n in "abcdefgh"]))
        source, extras = Source(f"{name}?sig={key}", part=(0, 0.6)), ["again"] * (name != "list.txt")
        return AudioDataModule(root=url, train=source, extras=extras, **HERE)

    names = ids(first := signed("hunter2"))
    state = first.state_dict()
    assert b"hunter2" not in pickle.dumps([names, state, dict(first.hparams), first.summary()])
    (renewed := signed("renewed")).load_state_dict(state)
    servers[0].heard.clear()
    assert ids(renewed) == names and "hunter2" not in "".join(servers[0].heard)


def test_no_report_log_or_error_quotes_a_signature(tmp_path, servers, caplog, capsys):
    url = servers[0].url
    put(tmp_path / "cut.wav", wav(1)[:30])
    names = ["a", "a", "cut", "absent"]
    put(tmp_path / "m.tsv", table_of(*(f"{url}/{name}.wav?sig=hunter2" for name in names), "absent.wav?sig=hunter2"))
    options = ["data=audio", f"data.root={url}", "data.train=m.tsv", "data.loader.num_workers=0", "data.on_error=skip"]
    with pytest.raises(SystemExit):
        commands.check([*options, "output=out/check"])
    commands.inspect([*options, "data.bad_rows.max_share=1", "output=out/page.html"])
    said = "".join(path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert "absent.wav" in said
    signed = f"{url}/a.wav?sig=hunter2"
    faulty = {
        "cells.tsv": f"id\taudio\nu\t{signed}\tmore\n",
        "unknown.csv": f"{signed},hello\n",
        "twice.txt": f"{signed}\n{signed}3\n",
        "shards.txt": f"{url}/a.tar?sig=hunter2\n",
        "wav.scp": f"u curl -H 'Authorization: Bearer hunter2' '{signed}' |\n",
    }
    for name, content in faulty.items():
        put(tmp_path / "faulty" / name, content)
        said += refusal(AudioDataModule(train=f"faulty/{name}").plan)
    for remote in ("hunter2", {"storage_options": '{"key": "hunter2"}'}):
        said += refusal(lambda: AudioDataModule(remote=remote))  # noqa: B023
    assert "hunter2" not in said + caplog.text + "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("location", "lasting"),
    [
        ("https://me:a/b@host/a.tar?sig=x:512:100", "https://host/a.tar:512:100"),
        ("https://host:8080/a@b.wav?x", "https://host:8080/a@b.wav"),
        ("https://host.org?mail=a@b&token=x", "https://host.org?mail=a@b"),
        ("https://host/get.php?id=3&X-Amz-Date=1&t=0123456789abcdef012345", "https://host/get.php?id=3"),
        ("https://host/get?id=3&hdnts=exp=1~hmac=2", "https://host/get?id=3"),
        ("https://host/watch?v=abc", "https://host/watch?v=abc"),
        ("what?.wav", "what?.wav"),
        ("k?v=1.wav", "k?v=1.wav"),
    ],
)
def test_what_stays_of_a_location(location, lasting):
    assert without_signature(location) == lasting


def test_a_message_keeps_its_own_punctuation():
    said = "Did you mean 's3://b/what?.wav'? See http://host/a?sig=1: it is gone (b.wav?sig=2)."
    assert safe_to_show(said) == "Did you mean 's3://b/what?.wav'? See http://host/a: it is gone (b.wav)."


@dataclasses.dataclass(frozen=True)
class Scored(Task):
    api_key: str = ""
    token: str = ""
    service: dict = dataclasses.field(default_factory=dict)
    pin: str = dataclasses.field(default="", metadata={"secret": True})
    text_key: str = "sentence"
    pad_token: str = "<pad>"
    max_tokens: int = 5

    def load(self, row, draw):
        return row.id

    def collate(self, items):
        return items


def test_a_tasks_keys_may_be_renewed_and_its_other_fields_are_still_compared(tmp_path):
    write_split(tmp_path, "train", varied(2))

    def made(key, **fields):
        service = {"headers": {"Authorization": f"Bearer {key}"}, "url": f"https://host.invalid/a?sig={key}"}
        return TaskDataModule(Scored(key, key, service, key, **fields), train="train", **HERE)

    list((data := made("hunter2")).train_dataloader())
    torch.save(state := open_state(data), "a.ckpt")
    assert "hunter2" not in f"{state} {data.hparams} {data.hparams_initial}"
    made("renewed-3").load_state_dict(state)
    for name, value in {"text_key": "words", "pad_token": "<blank>", "max_tokens": 6}.items():
        assert f"data.task.{name} was" in refusal(lambda: made("renewed-3", **{name: value}).load_state_dict(state))  # noqa: B023
    assert "cannot hold the api_key, token, service, pin" in refusal(lambda: TaskDataModule.from_checkpoint("a.ckpt"))
    # As an earlier release saved it.
    state["fingerprint"]["settings"]["task"]["api_key"] = "hunter2"
    made("renewed-3").load_state_dict(state)


class Private(SpeechToTextDataModule):
    def __init__(self, url, remote=None, **options):
        self.save_hyperparameters()
        tokenizer = {"model_type": "char"}
        super().__init__(root=self.hparams.url, train="train", remote=remote, tokenizer=tokenizer, **options, **HERE)


def test_a_subclass_saves_no_secret_and_its_checkpoint_runs_no_code(tmp_path, servers):
    own = servers[0]
    write_split(tmp_path, "train", varied(2))
    fitting = trainer(max_steps=1)
    fitting.fit(Recorder(), data := Private(f"{own.url}?sig=hunter2", HEADER))
    fitting.save_checkpoint(path := tmp_path / "a.ckpt")
    assert "?sig=hunter2" in own.heard[-1]
    assert b"hunter2" not in path.read_bytes() + pickle.dumps(data.hparams_initial)
    url = f"{own.url}/a.ckpt"
    assert "load_from_checkpoint(..., remote=...)" in refusal(lambda: Private.load_from_checkpoint(url))
    assert Private.load_from_checkpoint(url, remote=Remote(**HEADER)).tokenizer.pieces == data.tokenizer.pieces
    content = torch.load(path)
    makes_folder = {"_target_": "os.mkdir", "path": "the code was run"}
    for saved in ({"note": RunsCode()}, {"transforms": [makes_folder]}, {"allow_commands": True}):
        torch.save(content | {"datamodule_hyper_parameters": {"url": own.url, **saved}}, path)
        for place in (path, url):
            assert "code" in refusal(lambda: Private.load_from_checkpoint(place, weights_only=False))  # noqa: B023
    assert not (tmp_path / "the code was run").exists()


def test_a_components_key_may_be_renewed(tmp_path):
    def made(key):
        options = {"hf_token": key}
        return module(tmp_path / "corpus", transforms=lambda values, options=options: values)

    write_split(tmp_path / "corpus", "train", varied(2))
    (data := made("hunter2")).setup("fit")
    (renewed := made("renewed")).load_state_dict(open_state(data))
    assert open_state(renewed)["fingerprint"] == open_state(data)["fingerprint"]


def test_the_train_command_resumes_from_a_signed_url_without_showing_it(tmp_path, servers, caplog, capsys):
    write_split(tmp_path, "train", varied(2))
    options = ["data.train=train", "data.tokenizer.model_type=char", "data.loader.num_workers=0", "trainer.devices=1"]
    commands.train([*options, "trainer.max_epochs=1", "trainer.default_root_dir=first"])
    signed = f"{servers[0].url}/first/checkpoints/last.ckpt?sig=hunter2"
    commands.train([*options, "trainer.max_epochs=2", "trainer.default_root_dir=second", f"ckpt_path={signed}"])
    said = caplog.text + "".join(capsys.readouterr())
    assert said.count("epoch 0  step") == said.count("epoch 1  step") == 1 and "hunter2" not in said
