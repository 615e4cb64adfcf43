"""Finds the keys and passwords among a user's own settings, by their names, so that they are not saved or compared."""

import dataclasses
import re
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf

from speech_datamodule.storage.credentials import texts_in
from speech_datamodule.util.urls import is_url, without_secrets

# Is saved in a secret's place.
HIDDEN = "(secret)"
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authorization|storage_options|(^|_)(auth|pwd|cookies?|signature)$"
    r"|(api|access|account|auth|bearer|hf|hub|private|refresh|sas|session|subscription)_?(key|token)s?(_id)?$"
)
# Under a name such as `text_key` or `pad_token`, a column's name or a token such as <pad> is not a secret.
_LIKE_A_KEY = re.compile(r"(?![a-z_]{1,24}$)[\w+/=.:~%&-]{6,}", re.ASCII)


def is_secret(name: object, value: Any) -> bool:
    name = str(name).lower().replace("-", "_")
    texts = [value.decode("latin-1")] if isinstance(value, bytes) else texts_in(value)
    if _SECRET_NAME.search(name):
        return any(texts)
    return name.endswith(("key", "token")) and any(_LIKE_A_KEY.fullmatch(text.strip()) for text in texts)


def is_secret_field(owner: Any, name: object, value: Any) -> bool:
    """A dataclass's field may say so itself, with `metadata={"secret": ...}`."""
    field = getattr(owner, "__dataclass_fields__", {}).get(name)
    if field and "secret" in field.metadata:
        return field.metadata["secret"]
    return is_secret(name, value)


def hiding_secrets(value: Any) -> Any:
    """Returns the very same object if it holds no secret. Otherwise containers become plain, and an object `HIDDEN`."""
    if is_url(value):
        public = without_secrets(value)
        return value if public == value else public
    plain = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
    is_object = dataclasses.is_dataclass(type(value)) or isinstance(value, Namespace)
    if is_object:
        plain = getattr(value, "__dict__", {})
    if not isinstance(plain, Mapping | list | tuple):
        return value
    given = dict(plain if isinstance(plain, Mapping) else enumerate(plain))
    kept = {name: HIDDEN if is_secret_field(value, name, one) else hiding_secrets(one) for name, one in given.items()}
    if all(kept[name] is one for name, one in given.items()):
        return value
    if is_object:
        return HIDDEN
    return kept if isinstance(plain, Mapping) else list(kept.values())
