"""Says how to get an optional dependency that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from opgraph.errors import OptionError

_IN_THE_TORCH_EXTRA = ("huggingface_hub", "safetensors", "torch", "transformers")


@contextmanager
def needing_torch(what: str) -> Iterator[None]:
    """Wraps imports of PyTorch, and of the libraries that come with it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _IN_THE_TORCH_EXTRA:
            raise
        raise OptionError(
            f"{what} needs {package}, which is not installed. "
            "Install it with: pip install 'shardtune[torch]'"
        ) from error
