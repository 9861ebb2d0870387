"""Run tests/ranks over TCP between two network namespaces. It needs root, `ip` and 2 cores.

The namespaces are joined by one veth pair and have no other route, so nothing leaves them.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from launch import is_mpich, launch, mpiexec

HOSTS = "10.77.0.1", "10.77.0.2"
PREFIX = f"mpicoll-{os.getpid()}-"
LINK = "wire"
PROBE_BYTES = 32 << 20
PROBE = f"import mpicoll, numpy; mpicoll.init().world.broadcast(numpy.ones({PROBE_BYTES}, 'u1'))"

# Stands in for ssh. Each host gets a name, by which MPI tells nodes apart, and every other core.
REMOTE_SHELL = f"""#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec {PREFIX}$host unshare --uts \\
    taskset -c $((${{host##*.}} - 1))-{os.cpu_count() - 1}:2 sh -c "hostname $host; $*"
"""
ONLY_TCP = {
    "FI_PROVIDER": "tcp",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": LINK,
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}


def ip(command):
    return subprocess.check_output(["ip", *command.split()], timeout=30)


@contextmanager
def two_hosts():
    if os.geteuid():
        sys.exit("making network namespaces needs root")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so as to clean up
    near, far = (PREFIX + host for host in HOSTS)
    with ExitStack() as cleanup:
        for namespace in near, far:
            ip(f"netns add {namespace}")
            cleanup.callback(ip, f"netns delete {namespace}")
        ip(f"link add name {LINK} netns {near} type veth peer name {LINK} netns {far}")
        for host in HOSTS:
            ip(f"-n {PREFIX}{host} address add {host}/30 dev {LINK}")
            ip(f"-n {PREFIX}{host} link set dev {LINK} addrgenmode none up")
            ip(f"-n {PREFIX}{host} link set dev lo up")
        time.sleep(1.5)  # UCX skips a link until Linux reports it running, up to a second later
        yield


def bytes_crossed():
    (link,) = json.loads(ip(f"-n {PREFIX}{HOSTS[0]} -json -stats link show dev {LINK}"))
    return link["stats64"]["tx"]["bytes"] + link["stats64"]["rx"]["bytes"]


def launcher(shell, in_turn=True):
    """An mpiexec that runs on the first host, and deals out ranks in turn, or two to each."""
    shell.write_text(REMOTE_SHELL)
    shell.chmod(0o700)
    if is_mpich():
        options = ["-launcher", "ssh", "-launcher-exec", str(shell), "-iface", LINK]
        options += ["-hosts", ",".join(HOSTS), "-ppn", "1" if in_turn else "2"]
    else:
        options = ["--mca", "plm_rsh_agent", str(shell), "--bind-to", "none"]
        options += ["--map-by", "node" if in_turn else "slot"]
        options += ["--host", ",".join(f"{host}:2" for host in HOSTS)]
    return shlex.join([str(shell), HOSTS[0], "exec", *mpiexec(), *options])


def run(title, ranks, *arguments):
    """As with ssh, a shell reads the `arguments`."""
    before = bytes_crossed()
    job = launch(ranks, *arguments, env=ONLY_TCP | {"EXPECTED_RANKS": str(ranks)}, timeout=600)
    crossed = bytes_crossed() - before
    if job.returncode:
        sys.exit(f"{job.stdout}\n{title} failed on {ranks} ranks")
    print(f"{title} passed on {ranks} ranks; {crossed:,} bytes crossed the link", flush=True)
    return crossed


def main():
    with two_hosts(), tempfile.TemporaryDirectory() as folder:
        os.environ["MPIEXEC"] = launcher(Path(folder, "ssh"))
        mpiexec.cache_clear()
        if run(f"a broadcast of {PROBE_BYTES:,} bytes", 2, "-c", shlex.quote(PROBE)) < PROBE_BYTES:
            sys.exit("the data took another way than the link")
        for ranks in 2, 4:
            run("tests/ranks", ranks, "-m", "pytest", "--with-mpi", "-qx", "tests/ranks")


if __name__ == "__main__":
    main()
