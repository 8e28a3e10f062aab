"""These errors are shown to the user as one message. Any other exception is a bug."""


class InputError(Exception):
    """The input is bad, or there is no server.

    The message names the place and the remedy. The command exits with 2.
    """


class ClientError(InputError):
    """The client could not do its part, so the failure says nothing about the server."""
