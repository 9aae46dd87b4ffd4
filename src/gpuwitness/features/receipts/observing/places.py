"""Which files are a script's own, and which belong to the machine, to its libraries or to its user."""

import os
import site
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import FrameType

import gpuwitness
from gpuwitness.core.home import home

_SYSTEM = """
    /proc /sys /dev /etc /usr /lib /lib64 /bin /sbin /run /System /Library /private/etc /opt/homebrew
""".split()  # noqa: SIM905
_DATA = ("/dev/shm", "/run/media")
"""Within those, where users keep data: in memory, and on removable disks."""
# Libraries read these unasked. They are the user's own, so two honest runs differ in them.
_PERSONAL = (".netrc", ".config", ".aws", ".ssh", ".gitconfig", ".cache/matplotlib", ".matplotlib", ".triton")


def _personal() -> list[str]:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    token = os.environ.get("HF_TOKEN_PATH", os.environ.get("HF_HOME", f"{cache}/huggingface") + "/token")
    places = [token, f"{token}/../stored_tokens", *(f"~/{name}" for name in _PERSONAL)]
    return [os.path.normpath(os.path.expanduser(place)) for place in places]  # noqa: PTH111  # It never raises.


def _installed_in(folder: Path) -> Iterator[Path]:
    """What `pip install --target` has put there."""
    for found in folder.glob("*.dist-info"):
        yield from (
            folder / top
            for top in {file.parts[0] for file in metadata.Distribution.at(found).files or ()} - {".."}
        )


class Places:
    def __init__(self, script: Path) -> None:
        self.script_folder, self.working_folder = script.parent, Path.cwd()
        self._home = Path(os.path.expanduser("~"))  # noqa: PTH111  # It never raises.
        searched = [Path(os.path.abspath(each)) for each in sys.path]  # noqa: PTH100
        libraries = [each for each in searched if each.name in ("site-packages", "dist-packages")]
        standard = Path(os.__file__).parent
        own = [each for each in searched if each not in libraries and not each.is_relative_to(standard)]
        own = [each for each in own if each.parent not in (Path(sys.prefix), standard.parent)]
        installed: list[str | Path] = [
            *_SYSTEM,
            sys.prefix,
            sys.base_prefix,
            *libraries,
            *(place for folder in own for place in _installed_in(folder)),
            site.getusersitepackages(),
            home(),
            *_personal(),
            *filter(None, [sys.pycache_prefix]),
            Path(gpuwitness.__file__).parent,
        ]
        # The deepest folder that holds a file says whether it is the script's own.
        self._owners = dict.fromkeys([*own, *map(Path, _DATA)], True)
        self._owners |= {
            form: False for each in map(Path, installed) for form in (each.absolute(), each.resolve())
        }
        self._owners |= {self.script_folder: True, self.working_folder: True}
        self._own_code: dict[str, bool] = {}

    def is_own(self, path: Path) -> bool:
        if path.parent.suffix in (".dist-info", ".egg-info"):
            return False
        # Hugging Face's cache reads its pointer to a revision only if it has one. The files count.
        if path.parent.name == "refs" and "--" in path.parent.parent.name:
            return False
        return next((self._owners[place] for place in (path, *path.parents) if place in self._owners), True)

    def runs_own_code(self, frame: FrameType | None) -> bool:
        file = frame and frame.f_globals.get("__file__")
        if isinstance(file, str) and file not in self._own_code:
            self._own_code[file] = self.is_own(Path(file).absolute())
        return isinstance(file, str) and self._own_code[file]

    def within(self, path: Path) -> tuple[str, bool] | None:
        """Its path from the script's folder, and True, or from the working one. It spells out no home."""
        for folder, beside in ((self.script_folder, True), (self.working_folder, False)):
            through_home = path.is_relative_to(self._home) and folder in self._home.parents
            if path.is_relative_to(folder) and not through_home:
                return text_of(path.relative_to(folder).as_posix()), beside
        return None

    def name(self, path: Path) -> tuple[str, bool]:
        """As an input is named: by its path from the script's folder, and True, or by its last part."""
        place = self.within(path)
        return place if place and place[1] else (text_of(path.name), False)


def text_of(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")
