"""Makes a scratch root in a private mount namespace, where dkms builds the stand-in driver."""

import platform
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.system.patching.systems import CUFILE_JSON, KERNEL, VERSION, System

# /proc is a plain folder that the tests fill; only /proc/self is real, for bash's sake.
_MOUNTS = """
set -e
mount -t tmpfs scratch "$1"
cd "$1"
mkdir -p upper work root/usr root/dev root/proc root/real-proc root/tmp
mount -t overlay scratch -o "lowerdir=$2/usr:/usr,upperdir=$1/upper,workdir=$1/work" root/usr
mount -t tmpfs scratch root/usr/lib/modules
mount --rbind /proc root/real-proc
for name in null zero urandom; do touch root/dev/$name; mount --bind /dev/$name root/dev/$name; done
ln -s /real-proc/self root/proc/self
ln -s /proc/self/fd root/dev/fd
echo ready
exec cat
"""
_UPDATE_INITRAMFS = """#!/bin/sh
cat /etc/modprobe.d/*.conf /lib/modules/*/updates/dkms/*.ko 2>/dev/null |
    sha256sum >/boot/initrd.img
"""


class RealSystem(System):
    """Runs the real dkms, compiler and kmod, chrooted to the scratch root."""

    def __init__(self, root, headers):
        super().__init__(root)
        self.headers = headers

    def run_inside(self, *command):
        assert self.run(command, "/tmp/test.log"), self.text("/tmp/test.log")[-3000:]

    def add_kernel(self, kernel, version=VERSION, suffix=".ko"):
        """Installs the driver for a new kernel, which is the same headers under another name."""
        self.link(f"/lib/modules/{kernel}/build", self.headers)
        # dkms compresses to match the kernel's own modules.
        self.write(f"/lib/modules/{kernel}/modules.dep", f"kernel/any{suffix}:\n")
        self.write(f"/lib/modules/{kernel}/kernel/any{suffix}", "")
        self.dkms("install", kernel, version)

    def dkms(self, action, kernel=KERNEL, version=VERSION):
        target = [f"nvidia-standin/{version}", "-k", kernel, "-a", platform.machine()]
        self.run_inside("dkms", action, "--force", *target)
        self.run_inside("update-initramfs")

    def tags(self, kernel=KERNEL):
        """Returns the tags of the recipes that the installed modules were built with."""
        folder = f"/lib/modules/{kernel}/updates/dkms"
        paths = [f"{folder}/{name}" for name in self.names(folder)]
        fields = [line.partition(":")[0] for line in self.query("modinfo", *paths).splitlines()]
        return sorted(field for field in fields if field.startswith("ntx_gds_"))

    def start(self, *arguments):
        """Starts `ntx-gds patch` on this system, and returns the process without waiting."""
        command = [sys.executable, "-m", "ntx_gds", "patch", *arguments, "--root", self.root]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def save(self, name):
        shutil.rmtree(self.root.parent / name, ignore_errors=True)
        _copy_state(self.root, self.root.parent / name)

    def restore(self, name):
        """Puts the system back in a state that `save` kept."""
        for path in [*_state_paths(self.root), *self.root.glob("tmp/hold*")]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        _copy_state(self.root.parent / name, self.root)


def _state_paths(root):
    """Lists the folders that a test can change."""
    patterns = (
        "etc",
        "var",
        "boot",
        "sys",
        "proc/sys",
        "proc/driver",
        "usr/lib/modules/*",
        "usr/src/nvidia-standin-*",
    )
    return [path for pattern in patterns for path in root.glob(pattern)]


def _copy_state(source, target):
    for path in _state_paths(source):
        shutil.copytree(path, target / path.relative_to(source), symlinks=True)


@contextmanager
def real_system(folder, packages):
    """Yields the system, or None where there is no right to mount.

    The mounts vanish with the process that holds them.
    """
    unshare = ["unshare", "--mount", "--propagation", "private"]
    command = [*unshare, "sh", "-c", _MOUNTS, "sh", folder, packages]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if holder.stdout.readline() != b"ready\n":
            yield None
            return
        root = Path(f"/proc/{holder.pid}/root{folder}/root")
        headers = next(packages.glob("usr/src/linux-headers-*-cloud-*"))
        system = RealSystem(root, f"/usr/src/{headers.name}")
        _install(system)
        system.save("fresh")
        yield system


def _install(system):
    system.lay_out()
    shutil.copytree(
        "/etc/alternatives",
        system.root / "etc/alternatives",
        symlinks=True,
        ignore=_unneeded_alternatives,
    )
    system.write("/etc/dkms/framework.conf", "")
    system.write("/etc/ssl/openssl.cnf", "[req]\ndistinguished_name=dn\n[dn]\n")
    system.write("/etc/cufile.json", CUFILE_JSON)
    system.write("/usr/local/sbin/update-initramfs", _UPDATE_INITRAMFS, 0o755)
    system.write("/usr/local/sbin/nvidia-smi", "#!/bin/sh\ncat /smi.csv\n", 0o755)
    for folder in ("/var/lib/dkms", "/boot"):
        system.path(folder).mkdir(parents=True)
    system.add_gpu()
    system.load_driver()
    system.add_source()
    system.add_kernel(KERNEL)


def _unneeded_alternatives(folder, names):
    return set(names) - {"awk", "cc", "which"}
