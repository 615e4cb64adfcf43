"""Waits for a server that asks for fewer requests, and for the next try after any other failure."""

import datetime
import email.utils
import errno
import functools
import random
import re
from collections.abc import Callable, Mapping
from time import sleep, time
from typing import Any, TypeVar

from speech_datamodule.util.errors import ThrottledError
from speech_datamodule.util.reporting import log
from speech_datamodule.util.urls import without_secrets

Result = TypeVar("Result")

# Too many requests, unavailable or S3's SlowDown, and over the bandwidth limit.
_BUSY_STATUSES = (429, 503, 509)
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30
_FIRST_RETRY_SECONDS = 0.05
# The Hub's header, once no request remains: `"api";r=0;t=55`.
_RATE_LIMIT = re.compile(r"\br=0\s*;\s*t=(\d+)")
# It has no state, so it disturbs no seeded generator, and forked workers do not all wait alike.
_JITTER = random.SystemRandom()


class Busy(Exception):
    """One throttled request. It is no OSError, since clients would take that for a broken connection."""

    def __init__(self, reason: str, seconds: float) -> None:
        super().__init__(reason)
        self.seconds = seconds


def patiently(request: Callable[[], Result], url: str, most_seconds: float) -> Result:
    """Repeats a request for as long as it raises `Busy`, and waits at most this long in all."""
    waited = 0.0
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return request()
        except Busy as busy:
            server = "/".join(without_secrets(url).split("/")[:3])
            left = most_seconds - waited
            if left <= 0 or busy.seconds > left:
                raise _gave_up(server, busy, waited) from None
            _say_once(server, str(busy))
            seconds = min(max(busy.seconds, pause / 2) + _JITTER.uniform(0, pause / 2), left)
        sleep(seconds)
        waited += seconds
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def wait_to_retry(earlier_failures: int) -> None:
    sleep(_FIRST_RETRY_SECONDS * 4**earlier_failures * _JITTER.uniform(1, 1.5))


def require_not_busy(status: object, headers: Mapping[str, str] | None) -> None:
    busy = _busy_of(status, headers)
    if busy:
        raise busy


def busy_in(error: BaseException | None) -> Busy | None:
    """Returns the throttling that caused a client's error, or None if it has another cause."""
    if error is None or isinstance(error, Busy):
        return error
    busy = _busy_of(*response_in(error)) or busy_in(error.__cause__)
    # What s3fs makes of SlowDown.
    if not busy and isinstance(error, OSError) and error.errno == errno.EBUSY:
        return Busy("it is busy", 0)
    return busy


def _busy_of(status: object, headers: Mapping[str, str] | None) -> Busy | None:
    """Returns None unless a response means "later", and not "no"."""
    if not isinstance(status, int) or status < 400 or status in (404, 410):
        return None
    seconds = _seconds_asked({name.lower(): value for name, value in (headers or {}).items()})
    if status in _BUSY_STATUSES or seconds is not None:
        return Busy(f"status {int(status)}", seconds or 0)
    return None


def response_in(error: BaseException) -> tuple[Any, Any]:
    """Returns the HTTP status and headers that a client's error holds, or None for each that it lacks."""
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        # botocore's.
        details = response.get("ResponseMetadata", {})
        return details.get("HTTPStatusCode"), details.get("HTTPHeaders")
    if response is not None and hasattr(response, "status_code"):
        # The Hub's and Azure's.
        return response.status_code, getattr(response, "headers", None)
    # aiohttp's and Google's.
    status = getattr(error, "status" if hasattr(error, "status") else "code", None)
    return status, getattr(error, "headers", None)


def _seconds_asked(headers: Mapping[str, str]) -> float | None:
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", asked):
        return float(asked)
    until = _moment(asked)
    if until is not None:
        # The server's clock may differ from ours.
        return max(0, until - (_moment(headers.get("date", "")) or time()))
    limit = _RATE_LIMIT.search(headers.get("ratelimit", ""))
    return float(limit[1]) if limit else None


def _moment(date: str) -> float | None:
    try:
        moment = email.utils.parsedate_to_datetime(date)
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp()


@functools.cache
def _say_once(server: str, reason: str) -> None:
    log.warning("%s is throttling requests (%s), so they wait and are tried again.", server, reason)


def _gave_up(server: str, busy: Busy, waited: float) -> ThrottledError:
    asked = f", and asks for {busy.seconds:,.0f} s more" if busy.seconds else ""
    enough = round(2 * (waited + busy.seconds)) + 60
    return ThrottledError(
        f"{server} is still throttling requests ({busy}) after {waited:,.0f} s{asked}. To wait longer, set "
        f"data.remote.max_wait_seconds={enough}. To ask for less, lower data.remote.concurrency, or pack loose files."
    )
