"""The limits that Linux control groups put on this process, as Slurm, systemd and containers set them.

A limit may sit on the process's own group or on any ancestor, in version 1 or 2 of the interface.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_UNIFIED = ""  # version 2 has one hierarchy, which lists no controller


def cpu_limit(root: Path = Path("/")) -> float:
    """The cores' worth of time that the quotas allow, or inf. `root` holds `proc` and `sys`."""
    quotas = [_numbers(group / "cpu.max") for group in _groups(root, _UNIFIED)]
    quotas += [
        _numbers(each / "cpu.cfs_quota_us") + _numbers(each / "cpu.cfs_period_us") for each in _groups(root, "cpu")
    ]
    return min((quota[0] / quota[1] for quota in quotas if len(quota) == 2), default=math.inf)


def memory_limit(root: Path = Path("/")) -> float:
    """The bytes that the process may use, or inf. `root` holds `proc` and `sys`."""
    files = [group / "memory.max" for group in _groups(root, _UNIFIED)]
    files += [group / "memory.limit_in_bytes" for group in _groups(root, "memory")]
    return min((limit for file in files for limit in _numbers(file)), default=math.inf)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """The numbers in a file, without the "max" or "-1" that means no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The directories of the process's group and of its visible ancestors. Some may not exist."""
    own = _own_group(root, controller)
    for top, mount_point in _mounts(root, controller):
        # A container may be told the host's path while only its own group is mounted.
        visible = own.is_relative_to(top) and ".." not in own.relative_to(top).parts
        below = own.relative_to(top) if visible else PurePosixPath()
        yield from (root / mount_point.lstrip("/") / path for path in (below, *below.parents))


def _own_group(root: Path, controller: str) -> PurePosixPath:
    lines = re.findall(r"^\d+:([^:]*):(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE)
    return PurePosixPath(next((path for controllers, path in lines if controller in controllers.split(",")), "/"))


def _mounts(root: Path, controller: str) -> set[tuple[str, str]]:
    """Each mount of the controller's hierarchy, and the conventional one: the group at its top, and its mount point."""
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    found = {("/", f"/sys/fs/cgroup/{controller}".rstrip("/"))}
    for top, mount_point, kind, options in re.findall(pattern, _read(root / "proc/self/mountinfo"), re.MULTILINE):
        if controller in (options.split(",") if kind == "cgroup" else [_UNIFIED]):
            found.add((_unescaped(top), _unescaped(mount_point)))
    return found


def _unescaped(path: str) -> str:
    """A path from mountinfo, which writes spaces and backslashes as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
