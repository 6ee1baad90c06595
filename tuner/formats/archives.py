"""Takes files out of zip and tar archives, and names the formats that cltune does not read."""

import re
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from tuner.store.results_file import require_at_most
from tuner.text import printable

MAX_BYTES = 2 * 2**30
MAX_MEMBERS = 5000
# Real results shrink to between a third and a thirtieth. A small file may shrink further.
_MOST_RATIO, _SMALL_BYTES = 200, 2**24
_CHUNK = 2**18

_ZIP = re.compile(rb"PK(?:\x03\x04|\x05\x06)")
_TAR = re.compile(rb".{257}ustar(?:\0|  \0)", re.S)
_TO_CSV = "Save its table as CSV"
_UNPACK = "Unpack it, and import its files"
_OFFICE = f"it is a spreadsheet or another office document. {_TO_CSV}"
_OFFICE_MEMBERS = {"[Content_Types].xml", "mimetype"}
_MARKUP = rb"(?:\xef\xbb\xbf)?\s*<"
# Each pattern fits the first bytes of a format. The first that fits counts.
_OTHER_FORMATS = {
    _MARKUP + rb"(?i:!doctype html|html)": "it is a web page. Download the raw file instead",
    _MARKUP + rb"(?:\?xml|!--|[A-Za-z][^,;\n>]*>\s*<)": (
        "it is XML, which cltune does not read. Let KTT write its OutputFormat JSON instead"
    ),
    rb"version https://git-lfs": "it is a pointer of Git LFS. Fetch the file with git lfs pull",
    rb"\xd0\xcf\x11\xe0": _OFFICE,
    rb"PAR1\x15": f"it is a Parquet file. {_TO_CSV}",
    rb"ARROW1\0": f"it is an Arrow or Feather file. {_TO_CSV}",
    rb"\x89HDF": f"it is an HDF5 file. {_TO_CSV}",
    rb"MATLAB \d\.\d MAT": f"it is a MATLAB file. {_TO_CSV}",
    rb"\x93NUMPY": f"it is a NumPy array. {_TO_CSV}",
    rb"\x80[\x02-\x05]": f"it is a pickle, which could run code. {_TO_CSV}",
    rb"%PDF-": f"it is a PDF document. {_TO_CSV}",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "it is an image. Give the tuner's own file of results",
    rb"7z\xbc\xaf": f"it is a 7z archive. {_UNPACK}",
    rb"Rar!\x1a": f"it is a RAR archive. {_UNPACK}",
    rb"\xfd7zXZ": f"it is packed with xz. {_UNPACK}",
    rb"BZh\d1AY": f"it is packed with bzip2. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"it is packed with zstd. {_UNPACK}",
    rb"\x1f\x8b": f"it is gzipped twice. {_UNPACK}",
    rb"\xff\xfe|\xfe\xff|(?:[^\0]\0){8}|(?:\0[^\0]){8}": "it is UTF-16 text. Save it as UTF-8",
    rb"(?:[^\1-\7]*[\1-\7]){4}|\0": "it is no binary format that cltune knows. Give JSON or CSV",
}


def other_format(start: bytes) -> str:
    """Says what a file is and what to do, if it starts like a format that cltune does not read."""
    return next((text for pattern, text in _OTHER_FORMATS.items() if re.match(pattern, start)), "")


def is_archive(start: bytes) -> bool:
    return bool(_ZIP.match(start) or _TAR.match(start))


class Unpacked:
    """Counts the bytes that come out of one file, through all layers of packing."""

    def __init__(self, path: Path) -> None:
        self._packed, self._count = path.stat().st_size, 0

    def chunks(self, stream: IO[bytes]) -> Iterator[bytes]:
        while chunk := stream.read(_CHUNK):
            self._count += len(chunk)
            check_size(self._count)
            if self._count > max(_SMALL_BYTES, _MOST_RATIO * self._packed):
                raise ValueError(
                    f"it unpacks to over the limit of {_MOST_RATIO} times its size. "
                    "If it does hold results, unpack it yourself"
                )
            yield chunk


def check_size(nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES / 2**30:g} GiB, unpacked. Split it")


def extract(
    archive: IO[bytes], start: bytes, folder: Path, unpacked: Unpacked
) -> dict[Path, PurePosixPath]:
    """Returns each copy in `folder`, with its name in the archive.

    The copies are numbered, so that a name in the archive cannot lead out of the folder.
    """
    members = _zip_members(archive) if _ZIP.match(start) else _tar_members(archive)
    copies: dict[Path, PurePosixPath] = {}
    try:
        for given, stream in members:
            name = PurePosixPath(printable(given.replace("\\", "/")))
            # macOS adds a file of attributes for each real one.
            if "__MACOSX" in name.parts or name.name.startswith("."):
                continue
            copy = folder / str(len(copies))
            with copy.open("wb") as file:
                file.writelines(unpacked.chunks(stream))
            copies[copy] = name
    except (zipfile.BadZipFile, tarfile.TarError, NotImplementedError):
        raise ValueError("it is an archive that is cut short, or damaged") from None
    return copies


def _zip_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(stream) as archive:
        if _OFFICE_MEMBERS.intersection(archive.namelist()):
            raise ValueError(_OFFICE)
        require_at_most(MAX_MEMBERS, len(archive.infolist()), "files")
        check_size(sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            if member.is_dir():
                continue
            if member.flag_bits & 1:
                raise ValueError(f"it is a zip with a password. {_UNPACK}")
            # zipfile unpacks the other methods without a bound on memory, or not at all.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"it is a zip with another method than Deflate. {_UNPACK}")
            with archive.open(member) as content:
                yield member.filename, content


def _tar_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            require_at_most(MAX_MEMBERS, count, "files")
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, content
