"""Does to a file what users do, with the programs that they use."""

import os
import shutil
import subprocess
import time

# Each of these takes a path, and leaves the file's content as it is.
HARMLESS = {
    "touch": lambda path: subprocess.run(["touch", path], check=True),
    "chmod": lambda path: path.chmod(0o400),
    "link": lambda path: os.link(path, path.with_suffix(".link")),
    "rename": lambda path: path.rename(path.with_suffix(".renamed")),
    "delete": lambda path: path.unlink(),
}


def copy_times(source, target):
    status = source.stat()
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def cp_p(source, target):
    """Writes `source` into the inode of `target`, which keeps its modification time."""
    copy_times(target, source)
    subprocess.run(["cp", "-p", source, target], check=True)


def mv_copy(source, target):
    """Gives the name and the modification time of `target` to a new copy of `source`."""
    copy = shutil.copy(source, target.with_suffix(".new"))
    copy_times(target, copy)
    os.replace(copy, target)


def overwrite(path, offset, data):
    """Writes in place, and sets the modification time back."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def flip_bit(path, offset):
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1]))


def let_clock_tick():
    """Waits until a write would give a file that has just been written a new ctime."""
    time.sleep(0.03)


def open_files_in(folder):
    """Lists the files under `folder` that this process has open, once for each descriptor."""
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    targets = [os.path.realpath(link) for link in links]
    return [target for target in targets if target.startswith(f"{folder}/")]
