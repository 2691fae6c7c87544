"""A seccomp filter that lets a program start threads, but no process.

RLIMIT_NPROC does not bind root, and with one process, its own limits of time and memory are the whole sandbox's.
"""

import errno
import platform
import struct

from branchwise.engine.errors import InputError

# The architecture's audit number, `clone`, and the calls that are refused: fork and vfork where they exist, and
# unshare, shmget, msgget and memfd_create, which take memory that RLIMIT_AS does not count.
_MACHINES = {
    "x86_64": (0xC000003E, 56, (57, 58, 272, 29, 68, 319)),
    "aarch64": (0xC00000B7, 220, (97, 194, 186, 279)),
}
_CLONE3 = 435  # whose flags a filter cannot read. On ENOSYS, the C library falls back to `clone`
_CLONE_THREAD, _X32_CALLS = 0x10000, 0x40000000
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _FAIL, _KILL = 0x7FFF0000, 0x00050000, 0x80000000
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in seccomp_data


def no_processes() -> bytes:
    """Returns classic BPF. An instruction is an operation, how many to skip if true and if false, and a value."""
    if platform.machine() not in _MACHINES:
        raise InputError(f"The sandbox supports {' and '.join(_MACHINES)}, and this machine is {platform.machine()}.")
    architecture, clone, refused = _MACHINES[platform.machine()]
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _KILL)]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), (_RETURN, 0, 0, _KILL)]
    for call, error in {**dict.fromkeys(refused, errno.EPERM), _CLONE3: errno.ENOSYS}.items():
        program += [(_IF_EQUAL, 0, 1, call), (_RETURN, 0, 0, _FAIL | error)]
    program += [(_IF_EQUAL, 0, 3, clone), (_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_ANY_BIT, 1, 0, _CLONE_THREAD)]
    program += [(_RETURN, 0, 0, _FAIL | errno.EPERM), (_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
