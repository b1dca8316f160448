"""Tables and progress on the terminal."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from prettytable import PrettyTable

    table = PrettyTable(header, align="r")
    table.add_rows([list(row) for row in rows])
    print(table)


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback for the completed fraction. Without a terminal, print it every 10 s."""
    if sys.stdout.isatty() and "RANK" not in os.environ:
        from rich.progress import Progress

        with Progress(transient=True) as bar:
            task = bar.add_task(title, total=1)
            yield lambda fraction: bar.update(task, completed=fraction)
        return
    last_print_time = time.monotonic()

    def print_progress(fraction: float) -> None:
        nonlocal last_print_time
        if time.monotonic() - last_print_time > 10:
            last_print_time = time.monotonic()
            print(f"{title}: {fraction:.0%}", flush=True)

    yield print_progress
