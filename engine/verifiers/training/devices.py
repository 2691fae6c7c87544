"""Where the ranks run, and how much memory they have there."""

import os
from pathlib import Path

import torch

from branchwise.engine.errors import InputError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def first_device(devices: str, ranks: int, setting: str = "verifier.devices") -> torch.device:
    """Returns rank 0's device. Further ranks take the GPUs that follow it."""
    gpus = torch.cuda.device_count()
    choices = ["auto", "cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if devices not in choices:
        raise InputError(f"{setting}={devices} is not on this machine. Choose from {', '.join(choices)}.")
    if devices == "cpu" or not gpus:
        return torch.device("cpu")
    first = int(devices.partition(":")[2] or 0)
    if first + ranks > gpus:
        where = f" from {setting}={devices} on" if first else ""
        raise InputError(f"train.ranks={ranks} needs as many GPUs, and this machine has {gpus - first}{where}.")
    return torch.device("cuda", first)


def rank_memory(first: torch.device, ranks: int, free: bool = False) -> int:
    """Returns one rank's memory in bytes. With `free`, it leaves out what others, such as a gateway, hold on a GPU."""
    if first.type == "cpu":
        return host_memory() // ranks
    gpus = range(first.index, first.index + ranks)
    if not free:
        return min(int(torch.cuda.get_device_properties(gpu).total_memory) for gpu in gpus)
    torch.cuda.empty_cache()
    return min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)


def host_memory() -> int:
    """Returns the machine's memory in bytes, or the container's limit if that is lower."""
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
