"""The error for a user's mistake."""


class UserError(ValueError):
    """A setting, file or model that cannot be used. The message names the cause and the fix.

    Commands print the message alone, with no traceback.
    """


# How the error begins when the server's weights are no longer finite.
DIVERGED = "Training diverged"
