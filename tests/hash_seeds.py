"""Give a rank another hash seed. Forked ranks share one, but in a real launch each orders sets in its own way."""

import contextlib
import importlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from multiprocessing.connection import Client, Listener

_CONNECTIONS = []


def _seed_that_reorders(groups):
    program = f"print(all(list(set(group)) != own for group, own in {[(g, list(set(g))) for g in groups]}))"
    for seed in map(str, itertools.count()):
        answer = subprocess.check_output(
            [sys.executable, "-S", "-c", program], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        if answer.strip() == b"True":
            return seed


@contextlib.contextmanager
def other_interpreter(groups, preload):
    """Yield the address of an interpreter in which each of these groups of names has another order as a set."""
    variables = {**os.environ, "PYTHONHASHSEED": _seed_that_reorders(groups), "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")
        with subprocess.Popen(
            [sys.executable, __file__, address, *preload], env=variables, stdout=subprocess.PIPE
        ) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield address
            finally:
                server.kill()


def call_in(address, work):
    """Return `work()` from a fork of that interpreter, which has this rank's variables and ends when this rank does."""
    _CONNECTIONS.append(connection := Client(address))
    connection.send_bytes(pickle.dumps((dict(os.environ), work)))
    result, error = pickle.loads(connection.recv_bytes())
    assert error is None, error
    return result


def _answer(connection):
    variables, work = pickle.loads(connection.recv_bytes())
    os.environ.update(variables)
    watcher = threading.Thread(target=lambda: (connection.poll(None), os._exit(0)))
    watcher.start()
    try:
        connection.send_bytes(pickle.dumps((work(), None)))
    except BaseException:
        connection.send_bytes(pickle.dumps((None, traceback.format_exc())))
    watcher.join()


def _serve(address, *preload):
    for name in ("conftest", *preload):
        importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the forks
    listener = Listener(address, backlog=8)
    print("ready", flush=True)
    os.dup2(2, 1)
    while True:
        with listener.accept() as connection:
            if not os.fork():
                try:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _answer(connection)
                finally:
                    os._exit(1)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
