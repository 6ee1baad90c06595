"""Archives of results are read, and other well-known formats are refused by their names."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import foreign
import pytest
from foreign import saved
from support import sql

import tuner


def zipped(members, method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


def tarred(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, given in members.items():
            content = given if isinstance(given, bytes) else given.encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            member.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def of_kernel(name):
    return foreign.clblast(kernel_family=name, device="GTX 1080")


POSTED = {
    "gtx/": "",
    "gtx/clblast_copy_32.json": of_kernel("copy"),
    "gtx/more/clblast_pad_32.json.gz": gzip.compress(of_kernel("pad").encode()),
    "../clblast_xdot_32.json": of_kernel("xdot"),
    "__MACOSX/gtx/._clblast_copy_32.json": b"\0\5\x16\7",
    "gtx/.DS_Store": b"\0\0\0\1Bud1",
    "gtx/clblast_invert_16.json": '{"kernel_family": "invert", "results": []}',
    "gtx/log.txt": "kernel, time\nfailed\n",
    "gtx/clinfo.png": b"\x89PNG\r\n",
}


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_an_archive_is_read_as_its_files_of_results(tmp_path, db, pack):
    path = saved(tmp_path, "posted", pack(POSTED))
    done = tuner.import_(path)
    assert sql(db, "SELECT space, time_ms FROM best ORDER BY 1") == [
        (name, 0.75) for name in ("copy", "pad", "xdot")
    ]
    assert done[0].file == str(path / "gtx" / "clblast_copy_32.json")
    assert done[-1].notes[-1].endswith("gtx/clblast_invert_16.json, gtx/log.txt, gtx/clinfo.png.")
    assert tuner.replay(path, space="pad", sampler="exhaustive").optimum.time_ms == 0.75


def test_space_picks_one_kernel_of_an_archive(tmp_path, db):
    path = saved(tmp_path, "posted.zip", zipped(POSTED))
    with pytest.raises(tuner.RequestError, match="only of copy, pad, xdot"):
        tuner.import_(path, space="gemm")
    tuner.import_(path, space="pad")
    assert sql(db, "SELECT space, count(*) FROM searches, trials") == [("pad", 6)]


def test_space_names_the_files_of_an_archive_that_name_no_kernel(tmp_path):
    path = saved(tmp_path, "posted.zip", zipped({**POSTED, "a.csv": foreign.table()}))
    (done,) = tuner.import_(path, space="blur", device_name="A100")
    assert (done.file, done.spaces) == (str(path / "a.csv"), ["blur"])


def test_tables_in_an_archive_get_their_own_file_names(tmp_path, db):
    tables = {f"runs/blur-{name}.csv": foreign.table() for name in ("A100", "H100")}
    tuner.import_(saved(tmp_path, "a-b.zip", zipped(tables)), from_file_names=True)
    assert sql(db, "SELECT space, device FROM best ORDER BY 2") == [
        ("blur", "A100"),
        ("blur", "H100"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", zipped({**POSTED, "b.json": of_kernel("b")[:-9]}), "b.json: it is cut short"),
        ("a.zip", zipped(POSTED)[:-40], "cut short, or damaged"),
        ("a.zip", zipped({}), "empty archive"),
        ("a.zip", zipped({"a.xml": "<?xml ?>"}), "a.xml, and it is XML"),
        ("a.zip", zipped({"b.zip": zipped(POSTED)}), "Unpack the outer one"),
        ("a.zip", zipped(POSTED, zipfile.ZIP_BZIP2), "another method than Deflate"),
        ("a.xlsx", zipped({"[Content_Types].xml": "<a/>"}), "spreadsheet.* as CSV"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", "spreadsheet.* as CSV"),
        ("a", '<?xml version="1.0"?>\n<Metadata TimeUnit="Microseconds"/>', "it is XML"),
        ("a", gzip.compress(b'<Results>\n  <Result Time="1"/>\n</Results>'), "it is XML"),
        ("a.json", "\n\n<!DOCTYPE html>\n<html>", "web page"),
        ("a.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.json", '{"ConfigurationSpace": {}}', "T1 space"),
        ("a.toml", 'kernel = "k"\n', "cltune search --space"),
        ("a.yaml", "- time: 1\n", "it is YAML"),
        ("a", b"PAR1\x15\x04", "Parquet"),
        ("a", pickle.dumps([{"time": 1}]), "pickle"),
        ("a", lzma.compress(b"a,time\n"), "xz. Unpack"),
        ("a", bz2.compress(b"a,time\n"), "bzip2. Unpack"),
        ("a", b"7z\xbc\xaf\x27\x1c", "7z archive"),
        ("a", b"\x7fELF\2\1\1\3\0\0", "binary"),
        ("a.csv", foreign.table().encode("utf-16"), "UTF-16 text. Save it as UTF-8"),
        ("a.csv", foreign.table().encode("utf-16-le"), "UTF-16 text. Save it as UTF-8"),
        ("a.json", foreign.t4().encode("utf-16"), "UTF-16 text. Save it as UTF-8"),
        ("a", '<?xml version="1.0"?>'.encode("utf-8-sig"), "it is XML"),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 30 else "",
)
def test_what_cannot_be_read_is_named(tmp_path, db, name, content, message):
    with pytest.raises(tuner.RequestError, match=message):
        tuner.import_(saved(tmp_path, name, content))
    assert not db.exists()


def test_a_file_that_packs_too_well_is_read_once_it_is_unpacked(tmp_path):
    text = foreign.clblast().encode() + b" " * 2**25
    with pytest.raises(tuner.RequestError, match="unpack it yourself"):
        tuner.import_(saved(tmp_path, "a.gz", gzip.compress(text, 6)))
    assert tuner.import_(saved(tmp_path, "a.json", text))[0].new_trials == 6
