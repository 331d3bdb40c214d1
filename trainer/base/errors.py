"""How a command ends. The errors here are expected: they reach the user as one message, with no traceback."""

from enum import IntEnum


class Exit(IntEnum):
    FINISHED = 0
    FAILED = 1
    BAD_INPUT = 2
    STOPPED = 75  # EX_TEMPFAIL


class Failure(Exception):
    """The job cannot go on. The message names the cause and the fix."""

    exit_code = Exit.FAILED


class BadInput(Failure):
    """Running the same command again would fail in the same way."""

    exit_code = Exit.BAD_INPUT


class Stopped(Failure):
    """A signal or a lost peer interrupted the job, and the same command continues it."""

    exit_code = Exit.STOPPED
