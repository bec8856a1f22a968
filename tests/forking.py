"""A `python` for DVC to start stages with, which forks them from a process that has torch loaded.

A stage on a tiny model would spend nine tenths of its time on importing the same libraries.
"""

import importlib
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

_PRELOADED = "transformers.models.llama.modeling_llama", "peft", "sentence_transformers"
_CLIENT = """#!{python} -IS
import json, os, socket, sys
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
    server.connect(os.path.join(os.path.dirname(__file__), "socket"))
    request = json.dumps([os.getcwd(), dict(os.environ), sys.argv[2:]])
    socket.send_fds(server, [request.encode()], [1, 2])
    sys.exit(int(server.recv(8) or 1))
"""


@contextmanager
def python():
    """Yields the folder of that program. Its `imported` gets the packages that each stage had."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(f"{folder}/socket")
        listener.listen()
        Path(folder, "python").write_text(_CLIENT.format(python=sys.executable))
        Path(folder, "python").chmod(0o700)
        # Python notes at its start what kind of file it prints to, and a stage prints to a pipe.
        command = [sys.executable, __file__, folder]
        server = subprocess.Popen(command, stdin=listener, stdout=subprocess.PIPE)
        listener.close()  # A client then fails if the server has died, and does not wait.
        try:
            yield Path(folder)
        finally:
            server.kill()
            server.communicate()


def _serve(folder):
    runpy.run_path(str(Path(__file__).parents[1] / "stages/__init__.py"))  # the libraries' switches
    for name in _PRELOADED:
        importlib.import_module(name)
    listener = socket.socket(fileno=sys.stdin.fileno())
    while True:
        with listener.accept()[0] as client:
            if child := os.fork():
                os.waitpid(child, 0)
                continue
            try:
                status = _run_stage(client)
                with Path(folder, "imported").open("a") as log:
                    print(*{name.partition(".")[0] for name in sys.modules}, file=log)
                sys.stdout.flush()
                client.send(str(status).encode())
            finally:
                os._exit(0)


def _run_stage(client):
    request, (output, errors), *_ = socket.recv_fds(client, 2**17, 2)
    folder, environment, sys.argv = json.loads(request)
    os.dup2(output, 1)
    os.dup2(errors, 2)
    os.chdir(folder)
    os.environ.update(environment)
    sys.path[:1] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    _serve(sys.argv[1])
