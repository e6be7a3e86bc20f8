"""A guard for the processes that tutee starts."""

import traceback


def check_main_guard() -> None:
    """A spawned worker or rank imports the user's script, under this name, and must not start the same work again."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "__mp_main__" and frame.f_code.co_name == "<module>":
            raise SystemExit(
                "error: a new process has imported this script and run it again; "
                "put its calls of tutee under `if __name__ == '__main__':`"
            )
