"""Error types. Each message is written for the user: it names the cause and, where one exists, the fix."""


class IndexedError(Exception):
    """The base of every error that this package raises on purpose."""


class OptionError(IndexedError, ValueError):
    """An argument, or a combination of arguments, that cannot work."""


class InputError(IndexedError, ValueError):
    """Input text that cannot be read as asked."""


class FormatError(IndexedError, ValueError):
    """A dataset file that is damaged, or is not what its name says."""


class MissingFileError(IndexedError, FileNotFoundError):
    """A file or dataset that does not exist."""


class OutputExistsError(IndexedError, FileExistsError):
    """Output that a job would have to overwrite."""


class TokenizerError(IndexedError):
    """A tokenizer that cannot be loaded, or lacks something that the job needs."""


class StorageError(IndexedError):
    """A store that cannot be reached, or refuses a request."""


class WorkerError(IndexedError):
    """A worker process that died."""


class MissingDependencyError(IndexedError, ImportError):
    """An optional library that is not installed."""

    @classmethod
    def of(cls, library: str, purpose: str) -> "MissingDependencyError":
        return cls(f"{purpose} needs {library}: run `pip install {library}`")


class IndexedWarning(UserWarning):
    """Something that works, but is probably not what the user wants."""
