"""The errors that a user can cause. Each message is one line that names the cause."""


class MinidetError(ValueError):
    """Wrong usage, or an unusable model or device."""


class InputError(MinidetError):
    """One picture or video could not be read; the others may be fine."""
