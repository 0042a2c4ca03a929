"""Acquire file locks that do not outlive a killed process."""

import errno
from pathlib import Path

import filelock

LEASE_SECONDS = 30.0
_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire_lock(path: Path) -> filelock.BaseFileLock:
    """Acquire and return the lock at `path`, or raise `filelock.Timeout` if it is held.

    Some Lustre mounts have no flock. filelock's fallback is a marker file that outlives a killed
    job, so there the holder renews a lease instead, and an expired lease can be acquired.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise
        lock = filelock.SoftFileLease(path.with_suffix(".lease"), lease_duration=LEASE_SECONDS)
        lock.acquire(timeout=1.5 * LEASE_SECONDS, poll_interval=LEASE_SECONDS / 30)
    return lock
