"""Requests to S3, with retries and plain errors.

They go through botocore, which s3fs builds on, because s3fs's event loop does not survive a fork.
"""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from indexed.errors import (
    FormatError,
    IndexedError,
    MissingDependencyError,
    MissingFileError,
    OptionError,
    StorageError,
)

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.25
# A wrong address should show within seconds, but a transfer sits out a minute's outage.
LOOKUP_ATTEMPTS, TRANSFER_ATTEMPTS = 4, 9
MARK = "indexed-set"  # Metadata that the objects of one upload share.
_TRANSIENT_CODES = ("RequestTimeout", "BadDigest")


class Status(NamedTuple):
    size: int
    etag: str
    mark: str | None


def is_url(path: str | os.PathLike[str]) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]*://", os.fspath(path)) is not None


def split_url(url: str) -> tuple[str, str]:
    """The bucket and the key."""
    if not url.startswith("s3://"):
        raise OptionError(f"cannot use {url} as object storage: give an s3:// URL or a local path")
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


@cache
def _client_for(process: int, settings: tuple[tuple[str, str], ...]) -> Any:
    """The arguments only key the cache: a forked child must not share its parent's connections."""
    try:
        from botocore.config import Config
        from botocore.session import Session
    except ImportError:
        raise MissingDependencyError.of("s3fs", "a dataset on S3") from None
    config = Config(
        connect_timeout=3,
        read_timeout=60,
        retries={"total_max_attempts": 1},  # Its own retries do not cover a body that breaks off.
        # Many S3-compatible stores lack the newer checksums. Uploads carry an MD5.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return Session().create_client("s3", config=config)


def _client(url: str) -> Any:
    split_url(url)
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    try:
        return _client_for(os.getpid(), settings)
    except IndexedError:
        raise
    except Exception as error:
        raise StorageError(f"cannot use {url}: {error}. Check the AWS_ variables and ~/.aws") from None


def address(url: str) -> str:
    """What tells this object from one of the same name on another server."""
    return f"{_client(url).meta.endpoint_url} {url}"


def changed(url: str) -> FormatError:
    return FormatError(f"{url} was changed or removed after it was opened: open it again")


def _no_bucket(url: str) -> MissingFileError:
    return MissingFileError(f"there is no bucket {split_url(url)[0]}: check the name, or create it first")


class _DeniedError(StorageError):
    """The credentials are valid as far as the answer tells, but lack a right."""


def _refusal(url: str, status: int, code: str) -> IndexedError:
    if code == "NoSuchBucket":
        return _no_bucket(url)
    if status == 404:
        return MissingFileError(f"{url} does not exist")
    if status == 412:
        return changed(url)
    # The answer to HEAD has no body, so its code is its status.
    kind = _DeniedError if code in ("AccessDenied", "403") else StorageError
    return kind(f"access to {url} was refused ({code}): check the credentials, rights and region")


def request(operation: str, url: str, *, attempts: int = TRANSFER_ATTEMPTS, **arguments: Any) -> Any:
    """The answer to an operation on the object at `url`, or on the bucket if it has no key."""
    client = _client(url)
    from botocore import exceptions
    from urllib3.exceptions import SSLError

    bucket, key = split_url(url)
    for attempt in range(attempts):
        if attempt:
            time.sleep(FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
        try:
            answer = getattr(client, operation)(Bucket=bucket, **({"Key": key} if key else {}), **arguments)
            if "Body" in answer:
                answer["Body"] = answer["Body"].read()
            return answer
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            code = error.response.get("Error", {}).get("Code", "")
            if operation == "delete_object" and status == 404 and code != "NoSuchBucket":
                return {}  # Amazon calls this a success, and Google does not.
            if status < 500 and status not in (408, 429) and code not in _TRANSIENT_CODES:
                raise _refusal(url, status, code) from None
            cause = str(error)
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            SSLError,  # botocore lets this one through from inside a body.
        ) as error:
            cause = str(error)
        except exceptions.NoCredentialsError:
            raise StorageError(
                f"no credentials for {url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            ) from None
        except exceptions.BotoCoreError as error:
            raise StorageError(f"cannot use {url}: {' '.join(str(error).split())}") from None
        log.info("Attempt %d at %s failed: %s", attempt + 1, url, cause)
    raise StorageError(
        f"cannot reach {url} in {attempts} attempts ({cause}): check the network and AWS_ENDPOINT_URL"
    )


def _is_listed(url: str) -> bool:
    """False also without the right to list. Unlike HEAD, this request tells that from bad credentials."""
    bucket, key = split_url(url)
    with suppress(_DeniedError):
        page = request("list_objects_v2", f"s3://{bucket}", attempts=LOOKUP_ATTEMPTS, Prefix=key, MaxKeys=1)
        return any(entry["Key"] == key for entry in page.get("Contents", ()))
    return False


def status_of(url: str, *, attempts: int = LOOKUP_ATTEMPTS) -> Status | None:
    """None if the bucket has no such object, as far as these credentials can tell."""
    bucket, key = split_url(url)
    if not key:
        raise OptionError(f"{url} names no object: write s3://BUCKET/NAME")
    with suppress(MissingFileError):
        try:
            answer = request("head_object", url, attempts=attempts)
        except _DeniedError:
            # To those who may not list the bucket, S3 denies a missing key.
            if _is_listed(url):
                raise
            return None
        metadata = {name.lower(): value for name, value in answer["Metadata"].items()}
        return Status(answer["ContentLength"], answer["ETag"], metadata.get(MARK))
    # The answer to HEAD does not say what is missing. Rights may cover the keys and not the bucket.
    try:
        request("head_bucket", f"s3://{bucket}", attempts=1)
    except MissingFileError:
        raise _no_bucket(url) from None
    except StorageError as error:
        log.debug("Cannot look at the bucket: %s", error)
    return None


def urls_from(start: str, *, recursive: bool) -> Iterator[str]:
    """The objects whose URLs begin with `start`."""
    bucket, key = split_url(start)
    arguments = {"Prefix": key} if recursive else {"Prefix": key, "Delimiter": "/"}
    while True:
        page = request("list_objects_v2", f"s3://{bucket}", attempts=LOOKUP_ATTEMPTS, **arguments)
        yield from (f"s3://{bucket}/{entry['Key']}" for entry in page.get("Contents", ()))
        if not page["IsTruncated"]:
            return
        arguments["ContinuationToken"] = page["NextContinuationToken"]
