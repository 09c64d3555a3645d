"""Uploads that the same call continues after a kill."""

import base64
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from indexed.errors import MissingFileError
from indexed.storage import s3
from indexed.storage.atomic import StrPath, atomic_write
from indexed.storage.cache import content_key, user_cache_dir

PART_BYTES = 1 << 24
_MAX_PARTS = 10_000  # S3's limit.
_PARTS_AT_ONCE = 4


def local_stand_in(url: str) -> Path:
    """Where work that is bound for `url` waits. Every run finds the same path."""
    root = os.environ.get("INDEXED_STAGING_DIR") or user_cache_dir() / "staging"
    return Path(root).expanduser().absolute() / f"{content_key(s3.address(url))}-{url.split('/')[-1][-48:]}"


def mark_of(paths: Iterable[StrPath]) -> str:
    """A digest of the files that are uploaded together."""
    digest = xxhash.xxh3_128()
    for path in paths:
        digest.update(os.path.getsize(path).to_bytes(8, "little"))
        with open(path, "rb") as file:
            while data := file.read(1 << 20):
                digest.update(data)
    return digest.hexdigest()


def upload_together(
    files: Mapping[Any, StrPath],
    *,
    commits: Mapping[Any, StrPath],
    stale: Iterable[StrPath] = (),
    mark: str,
    before_replacing: Callable[[], None] = lambda: None,
) -> None:
    """Upload files, given as staged: URL. The old `commits` are deleted first, and the new ones come last.

    Large files are sent in parts before anything is replaced, since parts are invisible until they are
    joined. An object that bears `mark` already is not sent again.
    """
    last_steps = []
    for staged, final in (*files.items(), *commits.items()):
        url = os.fspath(final)
        status = None if staged in commits else s3.status_of(url, attempts=s3.TRANSFER_ATTEMPTS)
        if status is None or status.mark != mark:
            is_small = os.path.getsize(staged) <= PART_BYTES
            last_steps.append(
                partial(_put, staged, url, mark) if is_small else _send_parts(staged, url, mark)
            )
    before_replacing()
    for final in (*reversed(list(commits.values())), *stale):
        s3.request("delete_object", os.fspath(final))
    for step in last_steps:
        step()


def _put(staged: StrPath, url: str, mark: str) -> None:
    s3.request("put_object", url, Metadata={s3.MARK: mark}, **_checked(Path(staged).read_bytes()))


def _checked(data: bytes) -> dict[str, Any]:
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(digest).decode()}


def _sent_parts(url: str, upload: str) -> dict[int, str]:
    etags: dict[int, str] = {}
    while True:
        page = s3.request("list_parts", url, UploadId=upload, PartNumberMarker=max(etags, default=0))
        etags |= {part["PartNumber"]: part["ETag"] for part in page.get("Parts", ())}
        if not page["IsTruncated"]:
            return etags


def _begin_or_continue(url: str, plan: list[Any], note: Path) -> tuple[str, dict[int, str]]:
    """An upload's id, and the parts that it has."""
    # The note may be absent, the upload expired, or the right to list its parts lacking.
    with suppress(FileNotFoundError, s3.StorageError):
        upload, earlier_plan = json.loads(note.read_bytes())
        if earlier_plan == plan:
            return upload, _sent_parts(url, upload)
        s3.request("abort_multipart_upload", url, UploadId=upload)
    upload = s3.request("create_multipart_upload", url, Metadata={s3.MARK: plan[0]})["UploadId"]
    with atomic_write(note) as file:
        file.write(json.dumps([upload, plan]).encode())
    return upload, {}


def _send_parts(staged: StrPath, url: str, mark: str) -> Callable[[], None]:
    """Returns the step that joins the parts, which makes the object appear."""
    size = os.path.getsize(staged)
    part_bytes = max(PART_BYTES, -(-size // _MAX_PARTS))
    note = Path(f"{local_stand_in(url)}.upload")
    upload, sent = _begin_or_continue(url, [mark, part_bytes], note)

    def send(number: int) -> dict[str, Any]:
        if number not in sent:
            with open(staged, "rb") as file:
                file.seek((number - 1) * part_bytes)
                body = _checked(file.read(part_bytes))
            sent[number] = s3.request("upload_part", url, UploadId=upload, PartNumber=number, **body)["ETag"]
        return {"PartNumber": number, "ETag": sent[number]}

    with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
        parts = list(pool.map(send, range(1, -(-size // part_bytes) + 1)))
    return partial(_join_parts, url, upload, parts, mark, note)


def _join_parts(url: str, upload: str, parts: list[dict[str, Any]], mark: str, note: Path) -> None:
    try:
        s3.request("complete_multipart_upload", url, UploadId=upload, MultipartUpload={"Parts": parts})
    except MissingFileError:
        # If only the answer was lost, the retry finds the upload gone and the object there.
        if (status := s3.status_of(url)) is None or status.mark != mark:
            raise s3.StorageError(f"the upload to {url} was cancelled: run the command again") from None
    note.unlink(missing_ok=True)
