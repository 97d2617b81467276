"""The `--work` cache. Its key is a hash of the code that produces the cached files."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import numpy as np

import nearshot
from nearshot.arrays import Vectors

_REPOSITORY = Path(__file__).parents[2]
SOURCE_PATHS = (
    Path(nearshot.__file__).parent,
    _REPOSITORY / "benchmarks",
    _REPOSITORY / "tests/support/tiny_models.py",  # Builds the models of some benchmarks.
)
# The dependencies whose versions can change pixels, vectors, trained weights or index files.
DEPENDENCY_NAMES = (
    *("faiss-cpu", "nncf", "numpy", "opencv-python-headless", "openvino", "peft", "pillow"),
    *("pillow-heif", "pillow-jxl-plugin", "pyvips", "rawpy", "torch", "transformers"),
)


def get_or_create(path: Path, create: Callable[[Path], object]) -> Path:
    """Return `path`, a file or directory, after creating it if an earlier run has not.

    `create` receives a temporary path with the same name, which does not exist yet. That is moved
    to `path` only on success, so an interrupted result is never reused.
    """
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as directory:
            temporary_path = Path(directory, path.name)
            create(temporary_path)
            shutil.move(temporary_path, path)
    return path


def get_or_compute_vectors(path: Path, compute_vectors: Callable[[], Vectors]) -> Vectors:
    """Load the `.npy` file `path`, after saving `compute_vectors()` there if it does not exist."""
    get_or_create(path, lambda temporary_path: np.save(temporary_path, compute_vectors()))
    vectors: Vectors = np.load(path)
    return vectors


@contextmanager
def copy_library(library_path: Path) -> Iterator[Path]:
    """Yield a temporary copy of a cached library, for a benchmark that would modify it.

    The copy's parent directory is temporary too, and is on the library's file system.
    """
    with tempfile.TemporaryDirectory(dir=library_path.parent) as directory:
        yield shutil.copytree(library_path, Path(directory, "library"))


def compute_code_hash() -> str:
    """Hash the files in `SOURCE_PATHS` and the installed versions of `DEPENDENCY_NAMES`."""
    digest = hashlib.sha256()
    for source_path in SOURCE_PATHS:
        for path in _list_source_files(source_path):
            digest.update(path.relative_to(source_path.parent).as_posix().encode())
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    for name in DEPENDENCY_NAMES:
        versions = [distribution.version for distribution in metadata.distributions(name=name)]
        digest.update(f"{name} {versions[:1]}".encode())  # Python imports the first, if any.
    return digest.hexdigest()[:12]


def _list_source_files(source_path: Path) -> list[Path]:
    """List Python files and packaged arrays, without bytecode and editors' backup files."""
    if source_path.is_file():
        return [source_path]
    return sorted(path for path in source_path.rglob("*") if path.suffix in (".py", ".npz"))
