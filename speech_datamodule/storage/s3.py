"""Gets an object from S3 in a fraction of the time that botocore spends on a call.

A bucket's first request goes through botocore, which works out the endpoint, the region and the headers. Later ones
copy that request, and use only botocore's credentials and connections. Whatever is unusual or fails goes the long way.
"""

import base64
import contextlib
import functools
import hashlib
import hmac
import re
import time
import weakref
import zlib
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import quote

from speech_datamodule.storage.throttling import require_not_busy
from speech_datamodule.storage.web import Answer

_BLOCK_BYTES = 1 << 20
_HASH_OF_NOTHING = hashlib.sha256().hexdigest()
_SIGNED_FOR = re.compile(r"AWS4-HMAC-SHA256 Credential=[^,]*/\d{8}/([^/]*)/s3/aws4_request")
# The same in every request for a bucket.
_COPIED = (
    *("user-agent", "x-amz-checksum-mode", "x-amz-request-payer", "x-amz-expected-bucket-owner"),
    *(f"x-amz-server-side-encryption-customer-{name}" for name in ("algorithm", "key", "key-md5")),
)
_MADE_ANEW = (
    *("range", "authorization", "x-amz-date", "x-amz-content-sha256", "x-amz-security-token"),
    *("amz-sdk-invocation-id", "amz-sdk-request"),
)


class DamagedError(Exception):
    """An object's bytes do not have the checksum that S3 keeps."""


class _Pattern(NamedTuple):
    """A request is for `start` and the key. With no `region`, it is not signed."""

    start: str
    headers: dict[str, str]
    region: str | None


# For each client and bucket. None if its requests cannot be copied.
_patterns: weakref.WeakKeyDictionary[Any, dict[str, _Pattern | None]] = weakref.WeakKeyDictionary()
_sent: ContextVar[list[Any] | None] = ContextVar("sent", default=None)


async def answer_from_s3(file_system: Any, url: str, headers: Mapping[str, str]) -> Answer:
    bucket, key, version = file_system.split_path(url)
    await file_system.set_session()
    client = await file_system.get_s3(bucket)
    patterns = _patterns.setdefault(client, {})
    pattern = patterns.get(bucket)
    was_refused = False
    if pattern and not version:
        answer = await _copied(client, pattern, key, headers.get("Range"))
        if isinstance(answer, Answer):
            return answer
        was_refused = answer in (400, 401, 403)
    client.meta.events.register("before-send.s3.GetObject", _note_request, unique_id=f"{__name__}.sent")
    sent: list[Any] = []
    _sent.set(sent)
    given = {"Bucket": bucket, "Key": key, "VersionId": version, "Range": headers.get("Range"), **file_system.req_kw}
    result = await file_system._call_s3("get_object", **{name: value for name, value in given.items() if value})
    if sent and not version and patterns.get(bucket, True):
        now = _pattern_of(sent[-1], key)
        # If a copy of this very request was refused, it lacks something.
        patterns[bucket] = None if was_refused and now == pattern else now
    facts = result["ResponseMetadata"]
    receive = functools.partial(_read_body, result["Body"])
    return Answer(facts["HTTPStatusCode"], facts["HTTPHeaders"], receive, result["Body"].close)


def _note_request(request: Any, **_: Any) -> None:
    sent = _sent.get()
    if sent is not None:
        sent.append(request)


async def _read_body(body: Any) -> bytes:
    from botocore.exceptions import FlexibleChecksumError

    try:
        return await body.read(_BLOCK_BYTES)
    except FlexibleChecksumError as error:
        raise DamagedError("its checksum is wrong") from error


def _pattern_of(request: Any, key: str) -> _Pattern | None:
    headers = {name.lower(): _as_text(value) for name, value in request.headers.items()}
    if not request.url.endswith(f"/{_escaped(key)}") or not headers.keys() <= {*_COPIED, *_MADE_ANEW}:
        return None
    region = None
    if "authorization" in headers:
        signed = _SIGNED_FOR.match(headers["authorization"])
        if not signed:
            return None
        region = signed[1]
    copied = {name: headers[name] for name in _COPIED if name in headers}
    return _Pattern(request.url.removesuffix(_escaped(key)), copied, region)


async def _copied(client: Any, pattern: _Pattern, key: str, span: str | None) -> Answer | int:
    """Returns the status instead, or 0, if botocore must try. It has the retries, the redirects and the errors."""
    from botocore.awsrequest import AWSPreparedRequest

    headers = dict(pattern.headers)
    if span:
        headers["range"] = span
    url = pattern.start + _escaped(key)
    try:
        if pattern.region is not None:
            # These are renewed when they expire.
            credentials = await client._request_signer._credentials.get_frozen_credentials()
            _sign(url, headers, pattern.region, credentials)
        response = await client._endpoint.http_session.send(AWSPreparedRequest("GET", url, headers, None, True))
        raw = response.raw
        body = _Checked(raw.content, raw.headers if raw.status == 200 else {})
    except Exception:
        return 0
    if response.status_code in (200, 206) and body.can_check:
        return Answer(response.status_code, raw.headers, body.receive, raw.close)
    if response.status_code == 404:
        # Reading the message keeps the connection.
        with contextlib.suppress(Exception):
            await raw.read()
        raise FileNotFoundError(key)
    raw.close()
    require_not_busy(response.status_code, response.headers)
    return response.status_code if body.can_check else 400


def _sign(url: str, headers: dict[str, str], region: str, credentials: Any) -> None:
    """Adds AWS's signature, version 4, for a GET with no query. botocore's signer costs as much as the request."""
    protocol, _, host, path = url.split("/", 3)
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    headers["x-amz-date"] = now
    headers["x-amz-content-sha256"] = _HASH_OF_NOTHING
    if credentials.token:
        headers["x-amz-security-token"] = credentials.token
    signed = {**headers, "host": host.lower().removesuffix(":443" if protocol == "https:" else ":80")}
    names = sorted(signed.keys() - {"user-agent"})
    lines = [f"{name}:{signed[name]}" for name in names]
    request = "\n".join(["GET", f"/{path}", "", *lines, "", ";".join(names), _HASH_OF_NOTHING])
    text = "\n".join(["AWS4-HMAC-SHA256", now, scope, hashlib.sha256(request.encode()).hexdigest()])
    signature = hmac.digest(_signing_key(credentials.secret_key, scope), text.encode(), "sha256").hex()
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, SignedHeaders={';'.join(names)}, "
        f"Signature={signature}"
    )


@functools.lru_cache(8)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key


class _Checked:
    """Checks a whole object as botocore would. Of S3's other sums, it checks the CRCs only with an extra package."""

    def __init__(self, content: Any, headers: Mapping[str, str]) -> None:
        self._content = content
        sums = {name: headers.get(f"x-amz-checksum-{name}", "") for name in ("crc32", "sha1", "sha256")}
        # The sum of an object that was uploaded in parts ends with their number, and cannot be checked.
        sums = {name: value for name, value in sums.items() if value and "-" not in value}
        self._expected = sums.pop("crc32", None)
        self._found = 0
        self.can_check = not sums

    async def receive(self) -> bytes:
        piece = await self._content.readany()
        if self._expected:
            self._found = zlib.crc32(piece, self._found)
            if not piece and base64.b64encode(self._found.to_bytes(4, "big")).decode() != self._expected:
                raise DamagedError("its checksum is wrong")
        return piece


def _escaped(key: str) -> str:
    return quote(key, safe="/~")


def _as_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
