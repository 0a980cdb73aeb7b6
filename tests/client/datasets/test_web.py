import itertools
import multiprocessing
import pickle
import random
import re
import subprocess
import sys
import traceback
import zipfile

import fsspec
import pytest

from letterbox_client import read_records
from letterbox_client.datasets import Files, Part, RemoteFile, StorageError, records_in, stamp_of
from letterbox_client.datasets.stores import store
from tests.client.datasets.samples import IMAGES, PATTERNS, TREE, WHOLE_SHARDS, facts, write
from tests.client.datasets.web_server import web_server
from tests.client.datasets.writers import tar_bytes


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_FIRST_WAIT_S", 0.001)
    write(tmp_path, TREE)
    with web_server(tmp_path) as web:
        yield web


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(store, "_PATIENCE_S", 0.1)
    monkeypatch.setattr(store, "_PATIENCE_AT_FIRST_S", 0.1)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_url_gives_what_the_same_local_name_gives(web, tmp_path, pattern):
    local = facts(read_records(f"{tmp_path}/{pattern}"))
    assert facts(read_records(f"{web.url}/{pattern}")) == local


def test_other_file_systems_and_chains(web, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(store, "_BLOCK", 30_000)
    archive = tmp_path_factory.mktemp("zip") / "a.zip"
    with zipfile.ZipFile(archive, "w") as file:
        for name, data in TREE.items():
            file.writestr(name, data)
    for pattern in "", "a", "**/*.jpg", "shards/s.rec":
        local = facts(read_records(f"{tmp_path}/{pattern}"))
        assert facts(read_records(f"zip://{pattern}::file://{archive}")) == local
        assert facts(read_records(f"file://{tmp_path}/{pattern}")) == local


@pytest.mark.parametrize("lacks", ["nothing", "has_range", "has_version", "has_head"])
def test_passing_errors_change_nothing(web, tmp_path, lacks):
    setattr(web, lacks, False)
    chance, faults = random.Random(0), [None, None, None, "cut", "cut", "drop", 500, 503, 429]
    web.fault = lambda request: chance.choice(faults)
    assert facts(read_records(web.url)) == facts(read_records(tmp_path))


def test_a_server_that_compresses_unasked(web, tmp_path):
    web.compresses, faults = True, iter([None, "cut"])
    web.fault = lambda request: next(faults, None)
    assert [record.data for record in read_records(f"{web.url}/shards/s.tar")] == IMAGES


def test_a_stall_is_retried_from_the_byte_reached(web, monkeypatch):
    monkeypatch.setattr(store, "STALL_S", 1)
    web.fault = lambda request: "stall" if request.method == "GET" and not request.start else None
    assert [record.data for record in read_records(f"{web.url}/shards/s.tar")] == IMAGES
    assert web.requests[-1].start == web.cut_at


@pytest.mark.parametrize("name", [*(f"shards/{name}" for name in WHOLE_SHARDS), "a.jpg"])
def test_a_lasting_error_is_never_a_records(web, impatient, name):
    url, web.cut_at = f"{web.url}/{name}", len(TREE[name]) // 2
    faults, seen = iter([None, "cut"]), []
    web.fault = lambda request: None if request.name == "s.idx" else next(faults, 503)
    with pytest.raises(StorageError, match=rf"cannot read {re.escape(url)}, after .*status 503"):
        seen.extend(read_records(url))
    assert [record.data for record in seen] == IMAGES[: len(seen)]


@pytest.mark.parametrize(
    ("given", "failing"),
    [("a", "b"), ("a", "bare"), ("*/*/*", "b"), ("a.jpg", "a.jpg"), ("shards/s.rec", "s.idx")],
)
def test_a_lasting_error_never_hides_a_file(web, impatient, given, failing):
    web.fault = lambda request: 500 if request.name == failing else None
    with pytest.raises(StorageError, match=f"{failing}.*status 500"):
        list(read_records(f"{web.url}/{given}"))


@pytest.mark.parametrize("lacks", ["nothing", "has_range", "has_version"])
def test_two_versions_are_never_joined(web, tmp_path, lacks):
    setattr(web, lacks, False)
    # aiohttp discards what it still holds of a response that is cut, so this is more than it holds.
    gets, web.cut_at = itertools.count(), 4_000_000
    write(tmp_path, {"shards/s.mjpeg": b"".join(IMAGES) * 60})

    def fault(request):
        if request.method == "GET" and next(gets):
            return write(tmp_path, {"shards/s.mjpeg": b"".join(reversed(IMAGES)) * 60})
        return "cut"

    web.fault = fault
    with pytest.raises(StorageError, match="it changed while it was being read"):
        list(read_records(f"{web.url}/shards/s.mjpeg"))


def test_two_versions_are_never_joined_from_blocks(monkeypatch):
    monkeypatch.setattr(store, "_BLOCK", 30_000)
    memory = fsspec.filesystem("memory")
    memory.pipe("/set/s.mjpeg", b"".join(IMAGES))
    records = records_in(*Files(["memory://set"]), None, 1 << 20)
    assert next(records).data == IMAGES[0]
    memory.pipe("/set/s.mjpeg", b"".join(reversed(IMAGES)))
    with pytest.raises(StorageError, match="it changed while it was being read"):
        list(records)


def test_a_file_that_is_gone_is_unreadable(web, tmp_path):
    local, remote = read_records(tmp_path / "a"), read_records(f"{web.url}/a")
    (tmp_path / "a/1.jpg").unlink()
    records = list(remote)
    assert (facts(records), records[0].error.code) == (facts(local), "unreadable")


@pytest.mark.parametrize(
    ("url", "shown", "name"),
    [
        ("http://me:hush@cam/?action=snapshot", "http://cam/?action=snapshot", "cam"),
        ("simplecache::http://host/a.jpg?token=hush", "simplecache::http://host/a.jpg", "a.jpg"),
        ("http://host/a@2x.jpg?api_key=hush&auth=hush", "http://host/a@2x.jpg", "a@2x.jpg"),
        (f"http://host/get?key={'hush' * 8}&code=7", "http://host/get?code=7", "get"),
        ("http://host/get?author=x&key=a_long_name_of_a_file.jpg", None, "get"),
    ],
)
def test_a_name_keeps_what_tells_files_apart_and_no_secret(url, shown, name):
    assert (str(file := RemoteFile.parse(url)), file.name) == (shown or url, name)


def test_secrets_are_sent_and_never_shown(web, caplog):
    query = "?id=7&X-Amz-Signature=hush%2F&token=hush"
    url = web.url.replace("//", "//me:hush@") + "/shards/s.rec" + query
    web.fault = lambda request: 403 if request.method == "HEAD" or "idx" in request.name else None
    records = list(read_records(url))
    assert [record.data for record in records] == IMAGES
    assert str(records[0].file) == f"{web.url}/shards/s.rec?id=7"
    assert all(r.target.endswith(query) and r.headers["Authorization"] for r in web.requests)
    web.fault, web.requests[:] = lambda request: 403, []
    with pytest.raises(StorageError, match="HTTP status 403") as refusal:
        read_records(url)
    assert len(web.requests) == 2
    assert "s.idx" in caplog.text
    assert "hush" not in f"{records} {caplog.text} {traceback.format_exception(refusal.value)}"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://tok@h/a b.jpg?sv=1&sig=x&se=2", "https://h/a b.jpg"),
        ("https://h/a@2x.jpg?Expires=1&Key-Pair-Id=k&w=5&api_key=x", "https://h/a@2x.jpg?w=5"),
        ("sftp://me:p@ss@h:22/a.jpg", "sftp://me@h:22/a.jpg"),
        ("abfs://box@account/a.jpg", "abfs://box@account/a.jpg"),
        ("s3://b/what?key=1&", "s3://b/what?key=1&"),
        ("zip://a.jpg::https://me:x@h/a.zip?token=x", "zip://a.jpg::https://h/a.zip"),
    ],
)
def test_the_name_that_is_shown(url, shown):
    assert str(RemoteFile.parse(url)) == shown


def test_a_part_asks_only_for_its_own_shards(web, tmp_path):
    write(tmp_path, {f"n/{n:03}.tar": tar_bytes([("a.jpg", IMAGES[0])]) for n in range(300)})
    files = Files([web.url + "/n/{000..299}.tar"], part=Part(1, 100))
    for file in pickle.loads(pickle.dumps(list(files))):
        (record,) = files.read(file, None, 1 << 20)
        assert (record.file is file, record.stamp) == (True, stamp_of(file))
        assert record.stamp.size == 10240
    assert [r.name for r in web.requests if r.method == "GET"] == ["001.tar", "101.tar", "201.tar"]
    assert len(web.requests) == 303


def test_mistakes_are_named_at_once(web, impatient, monkeypatch):
    for pattern, name in ("a/{1..2}.jpg", "a/2.jpg"), ("a/*.png", "a/*.png"), ("no/*", "no/*"):
        with pytest.raises(ValueError, match=re.escape(f"no file or folder '{web.url}/{name}'")):
            read_records(f"{web.url}/{pattern}")
    with pytest.raises(StorageError, match="Protocol not known: s33"):
        read_records("s33://bucket/a")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ValueError, match=r"^s3:// needs a package that is missing.*s3fs.*$"):
        read_records("s3://bucket/a")


def test_a_name_that_exists_is_no_pattern_and_no_url(web, tmp_path, monkeypatch):
    write(tmp_path, {"[x].jpg": IMAGES[0], "{y,w}.jpg": IMAGES[1], "s33:/b/a.jpg": IMAGES[2]})
    monkeypatch.chdir(tmp_path)
    records = read_records(web.url + "/[x].jpg", web.url + "/{y,w}.jpg", "s33://b/a.jpg")
    assert [record.data for record in records] == IMAGES[:3]


def test_local_inputs_do_not_import_fsspec(web, tmp_path):
    code = (
        "import sys, letterbox_client as c; [*c.read_records('.')]; print('fsspec' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"False\n"


def test_a_fork_reads_for_itself(web):
    url = f"{web.url}/shards/s.tar"
    begun, fresh = read_records(url, url), read_records(url)
    next(begun)

    def child():
        assert [record.data for record in fresh] == IMAGES
        with pytest.raises(RuntimeError, match="before a fork"):
            list(begun)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert (process.exitcode, len(list(begun))) == (0, 47)
