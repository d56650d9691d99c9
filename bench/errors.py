"""The errors that the benchmark reports without a traceback."""


class BenchError(Exception):
    """A problem that the user can put right."""


class UnavailableError(Exception):
    """A peer has no configuration that runs on a cell."""


def describe(error: BaseException) -> str:
    """One line. Triton wraps a compiler's message in a listing of each calling function."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {' '.join(text.split())[:300]}"
