"""Joins a Ray cluster that is already there, through Ray's public API alone."""

from __future__ import annotations

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import grpc  # type: ignore[import-untyped]
import ray

from opgraph.errors import ClusterError
from runtime.system.environment import environment

_CONNECT_SECONDS = 5.0
_CLIENT, _CLIENT_PORT = "ray://", 10001
_HARMLESS_REQUEST = "/ray.rpc.NodeInfoGcsService/GetClusterId"
_ADVICE = "Give the HOST:PORT that `ray start --head` printed, or ray://HOST:PORT for Ray Client."


def check_has_no_secret(address: str | None, origin: str) -> None:
    """Ray takes no credentials from an address, and would copy them into its errors and logs."""
    if address and re.search("[@?#]", address):
        raise ClusterError(
            f"{origin} has a user, a password or a query, which Ray does not take. Give a token in "
            f"RAY_AUTH_TOKEN, with RAY_AUTH_MODE=token. {_ADVICE}"
        )


def join(address: str, origin: str) -> ExitStack:
    """Closing the result disconnects. `origin` is the option or variable that gave the address."""
    check_has_no_secret(address, origin)
    answer = None if address == "auto" else _probe(address, origin)
    with ExitStack() as stack:
        stack.callback(_disconnect)
        try:
            # The variable makes Ray try once, not twenty times.
            with _keeping_sigterm(), environment({"RAY_gcs_server_port_wait_time_s": "1"}):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ray.exceptions.RayError, OSError, RuntimeError, ValueError) as error:
            raise ClusterError(_explain(address, error, answer)) from error
        return stack.pop_all()


def _disconnect() -> None:
    with _keeping_sigterm():
        ray.shutdown()


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray replaces the handler of SIGTERM when it connects, and again when it disconnects."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)


def _probe(address: str, origin: str) -> grpc.StatusCode | None:
    """Refuse at once what Ray would keep trying for minutes.

    Gives the head's answer to a request that has no token, or None if it cannot be asked.
    """
    if address.lower().startswith(("http://", "https://")):
        unset = " Or unset it, to use a private Ray." if origin == "RAY_ADDRESS" else ""
        raise ClusterError(
            f"{origin} is {address}, the address of a Ray dashboard, which only takes jobs "
            f"(`ray job submit`). {_ADVICE}{unset}"
        )
    try:
        parts = urlsplit(f"//{address.removeprefix(_CLIENT)}")
        port = parts.port or (_CLIENT_PORT if address.startswith(_CLIENT) else None)
        if not parts.hostname or not port:
            raise ValueError(address)
        socket.create_connection((parts.hostname, port), _CONNECT_SECONDS).close()
    except ValueError:
        raise ClusterError(
            f"{origin} is '{address}', which is not the address of a Ray head. {_ADVICE}"
        ) from None
    except OSError as error:
        raise ClusterError(
            f"cannot reach a Ray cluster at {address} (from {origin}): "
            f"{error.strerror or error}. {_ADVICE}"
        ) from error
    if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
        return None
    answer = _ask(parts.netloc if parts.port else f"{parts.netloc}:{port}")
    if answer in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        raise ClusterError(f"what listens at {address} is not a Ray head. {_ADVICE}")
    if answer is grpc.StatusCode.OK and address.startswith(_CLIENT):
        raise ClusterError(
            f"{address} names the head's own port. Leave out {_CLIENT}, or give the port of Ray "
            f"Client, which is usually {_CLIENT_PORT}."
        )
    return answer


def _ask(target: str) -> grpc.StatusCode:
    with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary(_HARMLESS_REQUEST)(b"", timeout=_CONNECT_SECONDS)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


def _explain(address: str, error: Exception, answer: grpc.StatusCode | None) -> str:
    text = " ".join(str(error).split()).rstrip(".")
    cluster = f"the Ray cluster at {address}"
    if "Version mismatch" in text:
        if len(versions := re.findall(r"Ray: (\S+) Python: (\S+)", text)) == 2:
            theirs, ours = (f"Ray {each[0]} on Python {each[1]}" for each in versions)
            text = f"it runs {theirs}, and this process runs {ours}"
        return f"{cluster} has other versions: {text}. Install the cluster's versions here."
    refused = isinstance(error, ray.exceptions.AuthenticationError)
    if refused and answer is grpc.StatusCode.OK:
        return (
            f"{cluster} has authentication switched off, but it is on in this process. Set "
            "RAY_AUTH_MODE=disabled to join it as it is."
        )
    if refused:
        unsure = answer is not grpc.StatusCode.UNAUTHENTICATED
        return (
            f"{cluster} needs a token, and it is missing or wrong. Set RAY_AUTH_MODE=token, and "
            "RAY_AUTH_TOKEN to the token that the cluster started with."
        ) + " If its authentication is off, set RAY_AUTH_MODE=disabled instead." * unsure
    if answer is grpc.StatusCode.UNAUTHENTICATED:  # older versions of Ray do not name this cause
        return f"cannot join {cluster}: {text}. It needs a token, so check RAY_AUTH_TOKEN."
    return f"cannot join {cluster}: {text}. {_ADVICE}"
