"""Fetches a file from the Hugging Face Hub with no call to its API, which allows far fewer requests."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

_BLOCK_BYTES = 1 << 20

# By process, since a fork may copy a lock that is held.
_resolving: dict[int, threading.Lock] = {}


class Sent(NamedTuple):
    answer: Any
    blocks: Iterator[bytes]
    close: Callable[[], object]
    # The hash of a large file, or else empty.
    mark: str


def send(file_system: Any, url: str, headers: Mapping[str, str]) -> Sent:
    """It uses the Hub's own session and login. Its file system would list the folder, and scan that for each file."""
    from huggingface_hub import constants, utils

    address = _address(file_system, url)
    sent = {**utils.build_hf_headers(token=file_system.token), **headers, "Accept-Encoding": "identity"}
    options: dict[str, Any] = {"headers": sent, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    session: Any = utils.get_session()
    with contextlib.ExitStack() as stack:
        if callable(session.stream):
            answer = stack.enter_context(session.stream("GET", address, follow_redirects=True, **options))
            blocks = answer.iter_bytes()
        else:
            # Before 1.0, it used `requests`.
            answer = stack.enter_context(session.get(address, stream=True, **options))
            blocks = answer.iter_content(_BLOCK_BYTES)
        utils.hf_raise_for_status(answer)
        # A large file is on another server, and only the redirect has its hash.
        marks = [step.headers.get("X-Linked-Etag", "") for step in (*answer.history, answer)]
        return Sent(answer, blocks, stack.pop_all().close, max(marks))


def _address(file_system: Any, url: str) -> str:
    from huggingface_hub import hf_hub_url, utils

    endpoint = file_system.endpoint
    if hasattr(utils, "parse_hf_uri"):
        place = utils.parse_hf_uri(url)
        if place.is_bucket:
            return f"{endpoint}/buckets/{place.id}/resolve/{quote(place.path_in_repo)}"
        return hf_hub_url(
            place.id, place.path_in_repo, repo_type=place.type, revision=place.revision, endpoint=endpoint
        )
    # This asks, once in each process, whether the repository exists.
    with _resolving.setdefault(os.getpid(), threading.Lock()):
        old = file_system.resolve_path(url)
    if not hasattr(old, "repo_id"):
        return file_system.url(url)
    return hf_hub_url(old.repo_id, old.path_in_repo, repo_type=old.repo_type, revision=old.revision, endpoint=endpoint)
