"""TLS and headers, against a Triton that insists on both."""

import ssl
from types import SimpleNamespace

import pytest
import trustme

from letterbox_client import Client, ServerError
from tests.support import assert_row, jpeg
from tests.support.served.harness import add_model, command, needs_perf_analyzer, serving
from tests.support.served.proxy import proxy

HEADERS = {"Token": "sesame", "Triton-Grpc-Protocol-Token": "sesame"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Its HTTP has no TLS, so that comes from a proxy, as it would in production."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.test")
    pems = {"ca_cert": authority.cert_pem, "other": trustme.CA().cert_pem}
    for name, issued in {"server": server, "client": client}.items():
        pems |= {f"{name}_cert": issued.cert_chain_pems[0], f"{name}_key": issued.private_key_pem}
    for name, pem in pems.items():
        pem.write_to_path(folder / name)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "ca_cert")
    context.verify_mode = ssl.CERT_REQUIRED
    server.configure_cert(context)
    add_model(folder / "models", width=64, height=64)
    (folder / "a.jpg").write_bytes(jpeg())
    flags = ["--grpc-use-ssl=1", "--grpc-use-ssl-mutual=1", f"--grpc-root-cert={folder}/ca_cert"]
    flags += [f"--grpc-server-cert={folder}/server_cert", f"--grpc-server-key={folder}/server_key"]
    flags += [
        f"--{flag}=inference:token=sesame"
        for flag in ("grpc-restricted-protocol", "http-restricted-api")
    ]
    with serving(folder / "models", *flags) as triton, proxy(triton, context) as between:
        files = {name: folder / name for name in ("ca_cert", "client_cert", "client_key")}
        urls = {"http": between.url, "grpc": triton.address.url("grpc").replace("grpc", "grpcs")}
        yield SimpleNamespace(urls=urls, folder=folder, files=files)


def test_with_everything(guarded, scheme):
    with Client(guarded.urls[scheme], headers=HEADERS, **guarded.files) as client:
        assert_row(client([jpeg()]), 0, jpeg())


@pytest.mark.parametrize("lack", ["header", "trust", "certificate"])
def test_with_one_thing_lacking(guarded, scheme, lack):
    options = {"headers": HEADERS, "retries": 0, **guarded.files}
    changes, reason = {
        "header": ({"headers": {}}, "restricted"),
        "trust": ({"ca_cert": guarded.folder / "other"}, "(?i)certificate"),
        "certificate": ({"client_cert": None, "client_key": None}, "cannot reach"),
    }[lack]
    with (
        Client(guarded.urls[scheme], **options | changes) as client,
        pytest.raises(ServerError, match=reason),
    ):
        client([jpeg()])


@pytest.mark.parametrize(
    "words",
    [["scan"], pytest.param(["perf", "--concurrency=1", "--seconds=1"], marks=needs_perf_analyzer)],
)
def test_the_commands(guarded, scheme, words):
    options = [f"--{name.replace('_', '-')}={path}" for name, path in guarded.files.items()]
    options += [f"--header={name}: {value}" for name, value in HEADERS.items()]
    done = command(*words, "a.jpg", "--url", guarded.urls[scheme], *options, cwd=guarded.folder)
    assert done.returncode == 0, done.stderr
