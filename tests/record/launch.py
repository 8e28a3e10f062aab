"""Start the recording proxy for a test."""

import contextlib
import subprocess

from tests.support import COMMAND


@contextlib.contextmanager
def recorder(upstream, out, *flags, **options):
    """Yield the proxy's process, with its `url`. Afterwards it has `printed` and `noted`.

    `printed` is its stdout, and `noted` is its stderr.
    """
    arguments = ["record", "--upstream", upstream, "--port", 0, "--out", out, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes, **options) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on "), process.stderr.read()
            process.url = line.split()[-1]
            process.port = int(process.url.rpartition(":")[2])
            yield process
            process.terminate()
            process.printed, process.noted = process.communicate(timeout=60)
        finally:
            process.kill()
    assert "Traceback" not in process.noted, process.noted
