"""Faults of object stores. S3 is moto's server behind a proxy, both on loopback."""

import re
import select
import socket
import socketserver
import threading
from urllib.parse import unquote

import pytest
from pyarrow import fs

from shardtune.storage.runs.remote import RemoteFolder

OLD, NEW = b"old" * 1000, b"newer" * 1000


@pytest.fixture
def proxied(s3):
    """`proxied(name, allow)` is a URI at which `allow` sees each request's first line."""
    port = int(s3("").rpartition(":")[2])
    rules = []

    class Proxy(socketserver.BaseRequestHandler):
        """moto closes the connection after each request, so a connection has only one."""

        def handle(self):
            client, data = self.request, self.request.recv(1 << 16)
            if not rules[0](unquote(data.partition(b"\r\n")[0].decode())):
                denial = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                client.sendall(denial)
                return
            with socket.create_connection(("127.0.0.1", port)) as server:
                source = client
                while data:
                    (server if source is client else client).sendall(data)
                    source = select.select([client, server], [], [])[0][0]
                    data = source.recv(1 << 16)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()

        def uri(name, allow):
            rules.append(allow)
            return s3(name).replace(f":{port}", f":{proxy.server_address[1]}")

        yield uri
        proxy.shutdown()


def upload(folder, path, data):
    (path / "study.db").write_bytes(data)
    with folder.leased():
        folder.upload([path / "study.db"])


def download(folder, path):
    folder.download(path, ["study.db"])
    return (path / "study.db").read_bytes()


class Altered:
    """An object with some of its attributes replaced."""

    def __init__(self, original, **attributes):
        self._original = original
        vars(self).update(attributes)

    def __getattr__(self, name):
        return getattr(self._original, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._original.close()


def raising(error):
    def method(*arguments):
        raise error

    return method


def test_an_interrupted_upload_leaves_the_old_object(s3, tmp_path):
    folder = RemoteFolder(s3("interrupted"))
    upload(folder, tmp_path, OLD)
    system = folder._system

    def open_output_stream(path):
        stream = system.open_output_stream(path)
        return Altered(stream, write=raising(KeyboardInterrupt)) if "study.db" in path else stream

    folder._system = Altered(system, open_output_stream=open_output_stream)
    with pytest.raises(KeyboardInterrupt):
        upload(folder, tmp_path, NEW)
    assert download(folder, tmp_path) == OLD
    upload(RemoteFolder(s3("interrupted")), tmp_path, NEW)
    assert folder.names() == ["study.db"]


@pytest.mark.parametrize(("first", "second"), [(OLD, NEW), (NEW, OLD)], ids=["grows", "shrinks"])
def test_an_object_that_is_replaced_during_a_download_arrives_whole(
    first, second, s3, proxied, tmp_path
):
    writer, pending = RemoteFolder(s3(tmp_path.name)), [second]
    upload(writer, tmp_path, first)

    def replace_once(request):
        if request.startswith("GET") and pending:
            upload(writer, tmp_path, pending.pop())
        return True

    (tmp_path / "copy").mkdir()
    assert download(RemoteFolder(proxied(tmp_path.name, replace_once)), tmp_path / "copy") == second


@pytest.mark.parametrize("hides_missing", [False, True])
def test_credentials_for_a_prefix_are_enough(hides_missing, s3, proxied, tmp_path):
    prefix = f"team/{tmp_path.name}"
    direct = RemoteFolder(s3(prefix))

    def within_prefix(request):
        if hides_missing and (head := re.match(f"HEAD /runs/{prefix}/(\\S+)", request)):
            return head[1] in direct.names()
        return f" /runs/{prefix}/" in request or f"prefix={prefix}/" in request

    folder = RemoteFolder(proxied(prefix, within_prefix))
    assert folder.names() == []
    folder.download(tmp_path, ["study.db"])
    upload(folder, tmp_path, NEW)
    assert download(direct, tmp_path) == NEW and folder.names() == ["study.db"]


@pytest.mark.parametrize("kind", ["abfs", "other"])
def test_a_store_without_move(kind, tmp_path):
    """As Azure's accounts with a flat namespace."""
    (tmp_path / "run").mkdir()
    folder = RemoteFolder((tmp_path / "run").as_uri())
    unsupported = raising(NotImplementedError("FileSystem::Move() is not implemented"))
    folder._system = Altered(fs.LocalFileSystem(), type_name=kind, move=unsupported)
    for data in (OLD, NEW):
        upload(folder, tmp_path, data)
        assert (tmp_path / "run/study.db").read_bytes() == data
    assert folder.names() == ["study.db"]
