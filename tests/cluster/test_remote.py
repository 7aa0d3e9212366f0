"""Faults of object stores. S3 is moto's server behind a proxy, both on loopback."""

import re
import select
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pytest
from pyarrow import fs

from shardtune import RunError
from shardtune.storage import location, locks
from shardtune.storage.location import Remote, locate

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


def upload(folder, data):
    with locks.exclusive(folder, "search", "stop"):
        (folder / "study.db").replace(data)


def download(folder):
    return (folder / "study.db").read_all()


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


def test_an_interrupted_upload_leaves_the_old_object(s3, monkeypatch):
    folder = locate(s3("interrupted"))
    upload(folder, OLD)
    system, root = location._file_system(folder.uri)

    def open_output_stream(path):
        stream = system.open_output_stream(path)
        return Altered(stream, write=raising(KeyboardInterrupt)) if "study.db" in path else stream

    altered = Altered(system, open_output_stream=open_output_stream)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(location, "_file_system", lambda _: (altered, root))
        upload(folder, NEW)
    assert download(folder) == OLD
    upload(locate(s3("interrupted")), NEW)
    assert folder.names() == ["study.db"]


@pytest.mark.parametrize(("first", "second"), [(OLD, NEW), (NEW, OLD)], ids=["grows", "shrinks"])
def test_an_object_that_is_replaced_during_a_download_arrives_whole(
    first, second, s3, proxied, tmp_path
):
    writer, pending = locate(s3(tmp_path.name)), [second]
    upload(writer, first)

    def replace_once(request):
        if request.startswith("GET") and pending:
            upload(writer, pending.pop())
        return True

    assert download(locate(proxied(tmp_path.name, replace_once))) == second


@pytest.mark.parametrize("hides_missing", [False, True])
def test_credentials_for_a_prefix_are_enough(hides_missing, s3, proxied, tmp_path):
    prefix = f"team/{tmp_path.name}"
    direct = locate(s3(prefix))

    def within_prefix(request):
        if hides_missing and (head := re.match(f"HEAD /runs/{prefix}/(\\S+)", request)):
            return head[1] in direct.names()
        return f" /runs/{prefix}/" in request or f"prefix={prefix}/" in request

    folder = locate(proxied(prefix, within_prefix))
    assert folder.names() == []
    with pytest.raises(FileNotFoundError):
        download(folder)
    upload(folder, NEW)
    assert download(direct) == NEW and folder.names() == ["study.db"]


@pytest.mark.parametrize("kind", ["abfs", "other"])
def test_a_store_without_move(kind, tmp_path, monkeypatch):
    """As Azure's accounts with a flat namespace."""
    (tmp_path / "run").mkdir()
    folder = Remote(f"{kind}://run")
    unsupported = raising(NotImplementedError("FileSystem::Move() is not implemented"))
    system = Altered(fs.LocalFileSystem(), type_name=kind, move=unsupported)
    monkeypatch.setattr(location, "_file_system", lambda _: (system, str(tmp_path / "run")))
    for data in (OLD, NEW):
        upload(folder, data)
        assert (tmp_path / "run/study.db").read_bytes() == data
    assert folder.names() == ["study.db"]


def test_of_writers_that_start_together_only_one_is_let_in(s3, monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.1)
    folder, start, inside = locate(s3("race")), threading.Barrier(3), []

    def write(number):
        start.wait()
        try:
            with locks.exclusive(folder, "training", "stop"):
                inside.append(number)
                time.sleep(0.3)
                seen = list(inside)
                inside.remove(number)
                return seen == [number]
        except RunError:
            return None

    with ThreadPoolExecutor(3) as threads:
        was_alone = list(threads.map(write, range(3)))
    assert True in was_alone and False not in was_alone
    assert folder.names() == []
