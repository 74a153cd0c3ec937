"""Runs the real command in a process of its own, on one device."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time

_MODULE = "-m", "criticr_jax"


def command(*arguments, program=_MODULE):
    return [sys.executable, *program, *map(str, arguments)]


def criticr(*arguments, status=0, program=_MODULE, **options):
    done = subprocess.run(
        command(*arguments, program=program), capture_output=True, text=True, timeout=900, **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def on_full_disk(most_bytes, *arguments, once_logged_by=None):
    """The command's error, with a limit on the size of a file standing in for the disk.

    The limit holds from the start, or from the first message of the named logger.
    """
    code = f"""if True:
        import logging, resource, sys, criticr_jax.cli
        def fill_disk(*_):
            resource.setrlimit(resource.RLIMIT_FSIZE, ({most_bytes}, resource.RLIM_INFINITY))
            return True
        name = {once_logged_by!r}
        logging.getLogger(name).addFilter(fill_disk) if name else fill_disk()
        sys.exit(criticr_jax.cli.main())"""
    return criticr(*arguments, status=2, program=("-c", code)).stderr


def python(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def kill_when(ready, *arguments):
    """Sends SIGKILL to the command alone, once `ready()` holds. Returns the children it had."""
    import psutil

    with psutil.Popen(command(*arguments), stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + 600
        try:
            while not ready():
                assert process.poll() is None, "The command ended before it could be killed."
                assert time.monotonic() < deadline
                time.sleep(0.005)
            return process.children(recursive=True)
        finally:
            process.kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Pod:
    """The same program in two processes on loopback, with four simulated devices each."""

    def __init__(self, program, *, slurm=False, environment=os.environ):
        port, self.members, self.logs = free_port(), [], []
        for index in range(2):
            variables = {"JAX_NUM_CPU_DEVICES": 4}
            flags = (
                "--coordinator",
                f"127.0.0.1:{port}",
                "--process-count",
                2,
                "--process-index",
                index,
            )
            if slurm:
                flags = ()
                variables |= {
                    "JAX_COORDINATOR_PORT": port,
                    "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
                    "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
                    "SLURM_PROCID": index,
                    "SLURM_LOCALID": 0,
                    "SLURM_JOB_ID": 1,
                    **dict.fromkeys(
                        ("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"), 2
                    ),
                }
            self.logs.append(tempfile.TemporaryFile("w+"))  # noqa: SIM115
            member = subprocess.Popen(
                list(map(str, [*program, *flags])),
                env={**environment, **{name: str(value) for name, value in variables.items()}},
                stdout=self.logs[-1],
                stderr=subprocess.STDOUT,
            )
            self.members.append(member)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for member, log in zip(self.members, self.logs, strict=True):
            member.kill()
            member.wait()
            log.close()

    @property
    def output(self):
        return [os.pread(log.fileno(), 2**24, 0).decode() for log in self.logs]

    def wait_until(self, ready):
        deadline = time.monotonic() + 300
        while not ready():
            assert all(member.poll() is None for member in self.members), "\n".join(self.output)
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def finish(self, status=0):
        statuses = [member.wait(300) for member in self.members]
        assert statuses == [status, status], "\n".join(self.output)
        assert not any("Traceback" in output for output in self.output), "\n".join(self.output)
        return self.output


@contextlib.contextmanager
def converse(code, environment):
    """Runs code that answers each JSON line with one. Gives a function that asks it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes) as process:

        def ask(**question):
            print(json.dumps(question), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask
