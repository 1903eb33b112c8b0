"""The tuned configs, by name."""

import pathlib

from lightning_rl.core import configs
from lightning_rl.errors import ConfigError, suggestion

_PACKAGE = pathlib.Path(__file__).parent.parent
#: The wheel has them inside the package, and a checkout among its examples.
_FOLDER = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "examples/configs"


def files() -> dict[str, pathlib.Path]:
    """Each preset's file, by its name."""
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"), key=lambda path: path.stem)}


def path_of(name: str) -> str:
    """The file of a preset."""
    if (path := files().get(name.removesuffix(".yaml"))) is None:
        raise ConfigError(
            f"--preset: there is no {name}.{suggestion(name, files())} `lightning-rl presets` lists them."
        )
    return str(path)


def run(command: str, words: list[str]) -> None:
    """List the presets, or print those that are named."""
    if {"-h", "--help"} & {*words}:
        print("usage: lightning-rl presets [NAME ...]\n\nList the tuned configs, or print the named ones.")
    elif words:
        print(*(pathlib.Path(path_of(name)).read_text("utf-8") for name in words), sep="---\n", end="")
    else:
        # One write, for `| head`.
        print("".join(_line(name, path) for name, path in files().items()), end="")


def _line(name: str, path: pathlib.Path) -> str:
    data, first = configs.read(str(path))["data"], path.read_text("utf-8").splitlines()[0]
    note = first.removeprefix("# ") if first.startswith("#") else ""
    return f"{name:<24}{data['env']:<32}{int(data['total_frames']):>10,} frames  {note}".rstrip() + "\n"
