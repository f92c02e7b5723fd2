"""The exceptions that are about the user's input, and so are shown without a traceback."""


class UserError(Exception):
    """Something the user can mend. The message names the cause and says what to do."""


class UnusableRow(Exception):
    """A dataset row that cannot become a problem. It is dropped, and counted under this reason."""
