"""A remote data file's copy in the cache."""

import filecmp
from pathlib import Path

from filelock import FileLock

from vlm_data.files import remove_unfinished, written_whole
from vlm_data.fingerprint import digest_of
from vlm_data.remote.file import RemoteFile


def local_copy(file: RemoteFile, cache: Path, ending: str) -> Path:
    """It is fetched again when the server says that the file has changed, or cannot say."""
    status = file.status()
    folder = cache / "downloads" / digest_of([status.place])
    copy, fresh, stamp = folder / f"data{ending}", folder / "fresh", folder / "version"
    version = digest_of([status.version])
    with FileLock(folder / "lock"):
        if not (status.is_stamped and copy.exists() and stamp.exists() and stamp.read_text() == version):
            remove_unfinished(fresh)
            with written_whole(fresh) as out:
                file.copy_to(out, status.size)
            stamp.unlink(missing_ok=True)
            if copy.exists() and filecmp.cmp(copy, fresh, shallow=False):
                fresh.unlink()  # other ranks are reading the copy
            else:
                fresh.replace(copy)
            stamp.write_text(version)
    return copy
