"""Faults that are the user's to fix. Their text is shown as it is, without a traceback."""


class SetupError(Exception):
    """A setting, profile, file or program is wrong or missing. The message names the fix."""


class IdInUseError(SetupError):
    """Another worker has this one's id, so a report of the error would fail that worker."""


class PayloadError(Exception):
    """A request's payload cannot be served. The caller gets the message with status 422."""
