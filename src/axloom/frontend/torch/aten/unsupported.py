"""How any step of the translation declines."""


class Unsupported(Exception):
    """This has no native form, so PyTorch will run it. The message tells the user why."""


def require(holds: object, reason: str) -> None:
    if not holds:
        raise Unsupported(reason)
