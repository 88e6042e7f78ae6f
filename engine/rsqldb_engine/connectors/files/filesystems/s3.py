"""Objects in a bucket of S3, or of a store that speaks its protocol."""

import errno
import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile
from typing import Any

from rsqldb_engine.connectors.files.filesystems.protocol import FileInfo, FileSystem, is_hidden
from rsqldb_engine.formats.options import flag
from rsqldb_engine.formats.protocols import FormatError
from rsqldb_storage.common.s3 import S3Keys, endpoint_of, open_bucket
from rsqldb_storage.errors import UnavailableError

ENDPOINT, REGION, PATH_STYLE = "s3.endpoint", "s3.region", "s3.path.style.access"
ACCESS_KEY, SECRET_KEY, SESSION_TOKEN = "s3.access-key", "s3.secret-key", "s3.session-token"
OPTIONS = frozenset({ENDPOINT, REGION, PATH_STYLE, ACCESS_KEY, SECRET_KEY, SESSION_TOKEN})

_PATTERNS = {
    ENDPOINT: (r"https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?(?:/[\w.-]+)*/?", "like 'https://host:9000'"),
    REGION: (r"[\w-]+", "a name such as 'eu-west-1'"),
    ACCESS_KEY: (r"[!-~]+", "printable ASCII"),
    SESSION_TOKEN: (r"[!-~]+", "printable ASCII"),
}
_SCHEME = re.compile(r"s3a?://")
_ERROR_CODE = re.compile(r"<Code>(\w+)</Code>")
_TIMEOUT = timedelta(seconds=60)


def is_s3(path: str) -> bool:
    return bool(_SCHEME.match(path))


class S3FileSystem(FileSystem):
    is_local = False

    def __init__(self, options: Mapping[str, str]) -> None:
        found = re.fullmatch(rf"({_SCHEME.pattern}([A-Za-z0-9][A-Za-z0-9._-]*))((?:/[^/\0-\x1f]+)*)/?", options["path"])
        if not found or {".", ".."} & set(found[3].split("/")):
            raise FormatError(f"'path' is '{options['path']}', but must be like 's3://bucket/folder'.")
        for name, (pattern, wanted) in _PATTERNS.items():
            if name in options and not re.fullmatch(pattern, options[name], re.ASCII):
                raise FormatError(f"'{name}' must be {wanted}.")
        if (ACCESS_KEY in options) != (SECRET_KEY in options):
            raise FormatError(f"'{ACCESS_KEY}' and '{SECRET_KEY}' must be given together.")
        flag(options, PATH_STYLE)  # Flink's scripts carry it. The bucket is always named in the path.
        self._root, self._bucket, self.path = found[1], found[2], found[1] + found[3]
        self._options = options

    @property
    def endpoint(self) -> str:
        """The server to which requests go."""
        return endpoint_of(self._options.get(ENDPOINT), self._options.get(REGION))

    def is_glob(self) -> bool:
        return glob.has_magic(self.path)

    def files(self) -> dict[str, FileInfo]:
        pattern = self._key(self.path).split("/") if self._key(self.path) else []
        prefix = "/".join(takewhile(lambda part: not glob.has_magic(part), pattern))
        if prefix and not self.is_glob():
            with suppress(FileNotFoundError):
                if (file := self.info(self.path)).size:
                    return {self.path: file}
        with self._reporting(self.path):
            items = [item for page in self._client.list(prefix or None, chunk_size=1000) for item in page]
        # An empty object holds no rows, and may stand for a folder.
        files = (self._info(item) for item in items if item["size"] and _matches(item["path"].split("/"), pattern))
        return {file.name: file for file in sorted(files, key=lambda file: file.name.split("/"))}

    def require_files(self, *, may_be_none: bool = False) -> None:
        if not may_be_none and not self.files():
            raise FormatError(f"No file matches {self.path}.")

    def info(self, name: str) -> FileInfo:
        with self._reporting(name):
            return self._info(self._client.head(self._key(name)))

    def read(self, file: FileInfo, offset: int, count: int) -> bytes:
        wanted = {"range": (offset, offset + count), "if_match": file.etag}
        with self._reporting(file.name):
            return bytes(self._client.get(self._key(file.name), options=wanted).bytes())

    def make_folder(self, folder: str) -> None:
        """S3 has no folders."""

    def names_in(self, folder: str) -> list[str]:
        with self._reporting(folder):
            listed = self._client.list_with_delimiter(self._key(folder) or None)
        return [item["path"].rpartition("/")[2] for item in listed["objects"]]

    def put(self, name: str, data: memoryview, *, durable: bool) -> None:
        with self._reporting(name):
            self._client.put(self._key(name), data.tobytes())

    def delete(self, name: str) -> None:
        with self._reporting(name):
            self._client.delete(self._key(name))

    def lock(self, folder: str) -> AbstractContextManager[object]:
        return nullcontext()

    @cached_property
    def _client(self) -> Any:
        options, keys = self._options, S3Keys.from_environment()
        if ACCESS_KEY in options:
            keys = S3Keys(options[ACCESS_KEY], options[SECRET_KEY], options.get(SESSION_TOKEN))
        try:
            return open_bucket(self._bucket, options.get(ENDPOINT), options.get(REGION), keys, _TIMEOUT)
        except ImportError:
            raise FormatError("s3:// paths need a further library: pip install 'rsqldb[s3]'") from None

    def _key(self, name: str) -> str:
        return name[len(self._root) + 1 :]

    def _info(self, item: Mapping[str, Any]) -> FileInfo:
        changed_ns = int(item["last_modified"].timestamp()) * 10**9  # A listing has finer times than a HEAD request.
        return FileInfo(f"{self._root}/{item['path']}", item["size"], changed_ns, item["e_tag"])

    @contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        _ = self._client  # It reports a missing library.
        from obstore import exceptions

        try:
            yield
        except exceptions.PreconditionError:
            raise FormatError(f"{name} was replaced while the job was reading it.") from None
        except FileNotFoundError as error:
            cause = "the bucket does not exist" if "NoSuchBucket" in str(error) else "there is no such object"
            raise FileNotFoundError(errno.ENOENT, cause, name) from None
        except exceptions.BaseError as error:
            code, summary = _ERROR_CODE.search(str(error)), str(error).partition("\n")[0]
            if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
                cause = f"access was refused; check '{ACCESS_KEY}' and '{SECRET_KEY}'"
            elif re.search(r"status code: 4(?!08|29)|redirect", summary):
                cause = f"{self.endpoint} answered {code[1] if code else summary}"
            else:
                raise UnavailableError(f"{name} cannot be reached at {self.endpoint}: {summary}") from None
            raise OSError(errno.EACCES, cause, name) from None


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a key is, or lies in a folder that is, a match of the glob. Both are split at their slashes."""
    if not pattern:
        return not any(map(is_hidden, parts))
    if not parts or (glob.has_magic(pattern[0]) and is_hidden(parts[0])):
        return False
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
