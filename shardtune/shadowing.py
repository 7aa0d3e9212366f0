"""Our packages have common names, and a file in the user's folder may hide one of them."""

from importlib.util import find_spec
from pathlib import Path

from opgraph.errors import Error

_A_MODULE_OF = {"passes": "lower", "runtime": "group", "strategy": "plan"}


def check_not_shadowed() -> None:
    for package, module in _A_MODULE_OF.items():
        spec = find_spec(package)
        if spec and spec.origin and not Path(spec.origin).with_name(f"{module}.py").exists():
            raise Error(
                f"'{spec.origin}' hides the package '{package}', which is part of shardtune. "
                "Rename it, or work in another folder."
            )
