"""The one exception that stands for a mistake in what the user supplied."""


class InputError(ValueError):
    """Bad audio, table, config or model. Commands print the message without a traceback."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)
