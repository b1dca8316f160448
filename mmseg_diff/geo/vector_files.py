"""Literal paths for pyogrio, which parses every path as a URI."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_URI_SYNTAX = re.compile(r"[!;?\t\r\n]")


@contextmanager
def alias_vector_path(path: Path) -> Iterator[Path]:
    """Yield a path through which pyogrio reads or writes exactly the file at ``path``.

    If ``path`` contains URI syntax, the alias is in a temporary directory, with symbolic links to
    the file and its sidecars. Files that are written there are moved beside ``path`` on success.
    """
    path = path.absolute()
    if not _URI_SYNTAX.search(str(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        # GDAL identifies a zipped format by both of its extensions.
        is_zipped = path.name.lower().endswith((".shp.zip", ".gpkg.zip", ".gdb.zip"))
        alias = Path(directory, "layer" + "".join(path.suffixes[-2 if is_zipped else -1 :]))
        for sibling in path.parent.iterdir():
            if sibling.stem == path.stem:
                alias.with_suffix(sibling.suffix).symlink_to(sibling)
        yield alias
        for written_path in Path(directory).iterdir():
            if not written_path.is_symlink():
                shutil.move(written_path, path.with_suffix(written_path.suffix))
