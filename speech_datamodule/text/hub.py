"""Fetches a Hugging Face tokenizer once, as plain values that the cache and a checkpoint can hold."""

import base64
import contextlib
import importlib
import json
import re
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from speech_datamodule.util.cache import Cache, file_version
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.reporting import log, name_some

# Format 1 split each part of a prompt on its own, and knew no rules of Marian, NLLB or Whisper.
STATE_VERSION = 2
FAST_FILE = "tokenizer.json"
# The decoder's start token, for a folder that has Whisper's tokenizer but not the model's config, which names it.
_WHISPER_START = "<|startoftranscript|>"
_WHISPER_POSITIONS = 448
# ISO 639 has had two codes for each of Hebrew, Indonesian, Yiddish and Javanese.
_SAME_LANGUAGE = (("he", "iw"), ("id", "in"), ("yi", "ji"), ("jv", "jw"))
# The language tokens of NLLB and SeamlessM4T, which do not list them.
_LANGUAGE_TOKEN = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}|__\w+__")


def imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SettingsError(
            f"A pretrained tokenizer needs {name}. Install it with: pip install 'speech-datamodule[pretrained]'."
        ) from error


def load_with_transformers(name: str) -> Any:
    return imported("transformers").AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def fetch_tokenizer(
    name: str, folder: Path, symbols: Sequence[str], cache: Cache, *, is_source: bool
) -> dict[str, Any]:
    """Loads from `folder` if it exists, and otherwise from the hub by `name`. A cached name is not looked up again."""
    place, key = _located(name, folder)
    saved = cache.value("pretrained", [STATE_VERSION, key, list(symbols)], lambda: _fetch(place, symbols))
    if is_source and "side" in saved:
        return saved | {"side": "source"}
    return saved


def fetch_chat_templates(name: str, folder: Path, cache: Cache) -> dict[str, Any]:
    """Returns a model's `templates` by name, which may be none, and the `special_tokens` that they can use."""
    place, key = _located(name, folder)
    return cache.value("chat-templates", key, lambda: _fetch_chat_templates(place))


def _located(name: str, folder: Path) -> tuple[str, Any]:
    """Returns what transformers is to load, and a cache key for it."""
    if folder.is_dir():
        return str(folder), [[file.name, file_version(file)] for file in sorted(folder.iterdir()) if file.is_file()]
    if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise SettingsError(
            f"data.tokenizer.pretrained is {name!r}, which is not a folder. Give a folder that save_pretrained wrote, "
            "or a name such as openai/whisper-tiny."
        )
    return name, name


def _fetch_chat_templates(name: str) -> dict[str, Any]:
    with _loading(name):
        tokenizer = load_with_transformers(name)
        processor, others = imported("transformers").ProcessorMixin.get_processor_dict(name)
    # An audio model keeps its template with its processor, and its tokenizer may have one that knows only text.
    found = processor.get("chat_template") or others.get("chat_template") or tokenizer.chat_template or {}
    templates = {"default": found} if isinstance(found, str) else found
    return {"templates": templates, "special_tokens": tokenizer.special_tokens_map}


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    imported("transformers")
    try:
        yield
    except Exception as error:  # The hub's client and each kind of tokenizer have errors of their own.
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            cause = "It comes with code of its own, which is never run here. Load it yourself, and give the object."
        elif not Path(name).is_dir():
            cause = f"There is no such folder, and Hugging Face's client says: {cause}"
        raise SettingsError(f"Cannot load the tokenizer {name!r} of data.tokenizer.pretrained. {cause}") from error


def _fetch(name: str, symbols: Sequence[str]) -> dict[str, Any]:
    log.info("Loading the tokenizer of %s.", name)
    transformers = imported("transformers")
    with _loading(name):
        tokenizer = load_with_transformers(name)
        config = transformers.PretrainedConfig.get_config_dict(name)[0]
    if not isinstance(tokenizer, transformers.PreTrainedTokenizer | transformers.PreTrainedTokenizerFast):
        raise SettingsError(
            f"The tokenizer of {name} is a {type(tokenizer).__name__}, which data.tokenizer.pretrained cannot hold: it "
            "is not one of transformers' usual two kinds. Load it yourself, wrap it in a class with the members that "
            "docs/text.md lists, and give that object as data.tokenizer."
        )
    ids = tokenizer.get_vocab()
    marked = (str(token) for token in tokenizer.added_tokens_decoder.values() if token.special)
    special = sorted({*tokenizer.all_special_tokens, *marked} & ids.keys())
    # With no vocabulary file, transformers makes a tokenizer of the special tokens alone.
    if len(ids.keys() - {*special}) < 2:
        raise SettingsError(f"{name} has no tokenizer files. Save them there with the tokenizer's save_pretrained.")
    if missing := [symbol for symbol in symbols if symbol not in ids]:
        raise SettingsError(
            f"data.tokenizer.user_symbols has {name_some(missing)}, which {name} lacks. Add them with the "
            "tokenizer's add_tokens, save it to a folder, and resize the model's embeddings to match."
        )
    files = {file: base64.b64encode(zlib.compress(content)).decode() for file, content in _files(tokenizer).items()}
    saved = {"version": STATE_VERSION, "files": files, "special_tokens": special, "symbols": list(symbols)}
    # Marian has a SentencePiece model for each side of a translation.
    if hasattr(tokenizer, "spm_target"):
        saved["side"] = "target"
    start = ids.get(_WHISPER_START)
    if languages := _target_languages(tokenizer, special):
        saved["languages"] = languages
        start = tokenizer.eos_token_id
    if _WHISPER_START in ids and config.get("model_type", "whisper") == "whisper":
        positions = config.get("max_target_positions", _WHISPER_POSITIONS)
        saved["whisper"] = {"max_positions": positions, "languages": _whisper_languages(ids)}
    return saved | _special_ids(name, tokenizer, config.get("decoder_start_token_id", start))


def _target_languages(tokenizer: Any, special: Sequence[str]) -> dict[str, Any] | None:
    """Returns the language tokens that NLLB and its kin add to each text, and whether they come last."""
    if not hasattr(tokenizer, "set_tgt_lang_special_tokens"):
        return None
    ids = getattr(tokenizer, "lang_code_to_id", None)
    if not ids:
        ids = {token: tokenizer.convert_tokens_to_ids(token) for token in filter(_LANGUAGE_TOKEN.fullmatch, special)}
    if not ids:
        return None
    code = next(iter(ids))
    tokenizer.set_tgt_lang_special_tokens(code)
    return {
        "ids": {tokenizer.convert_ids_to_tokens(index): index for index in ids.values()},
        "are_last": ids[code] not in tokenizer.prefix_tokens,
    }


def _whisper_languages(ids: dict[str, int]) -> dict[str, str]:
    """Returns the vocabulary's code for each name and code of a language, in lower case."""
    names = imported("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE
    codes = {code: code for code in names.values() if f"<|{code}|>" in ids}
    for pair in _SAME_LANGUAGE:
        for code, other in (pair, pair[::-1]):
            if f"<|{code}|>" in ids:
                codes[code] = code
                codes.setdefault(other, code)
    return codes | {name: codes[code] for name, code in names.items() if code in codes}


def _files(tokenizer: Any) -> dict[str, bytes]:
    if tokenizer.is_fast:
        return {FAST_FILE: tokenizer.backend_tokenizer.to_str().encode()}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir()) if file.is_file()}
    # These two options record where it was loaded from, and the saved state must be the same on every machine.
    options = json.loads(files["tokenizer_config.json"])
    options = {name: value for name, value in options.items() if name not in ("is_local", "local_files_only")}
    return files | {"tokenizer_config.json": json.dumps(options, sort_keys=True).encode()}


def _special_ids(name: str, tokenizer: Any, decoder_start: int | None) -> dict[str, int]:
    """A missing special id is replaced by another one, since the model has no embedding for a new id."""

    def first(*roles: str) -> int | None:
        return next((found for role in roles if (found := getattr(tokenizer, f"{role}_token_id")) is not None), None)

    if (eos := first("eos", "sep", "pad")) is None:
        raise SettingsError(f"{name} has no end token and no padding token. Set one, and save the tokenizer again.")
    ids = {"pad_id": first("pad"), "unk_id": first("unk"), "bos_id": first("bos", "cls", "pad")}
    ids["decoder_start_id"] = ids["bos_id"] if decoder_start is None else decoder_start
    return {"eos_id": eos} | {role: eos if found is None else found for role, found in ids.items()}
