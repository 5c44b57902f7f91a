"""Runs independent tasks, in this thread or on an executor."""

import pickle
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, as_completed, wait
from typing import Any, TypeVar

from narrowfloat.errors import InvalidTypeError

Progress = Callable[[int, int], None]
Result = TypeVar("Result")


def check_executor(operation: str, executor: object) -> None:
    if hasattr(executor, "get_executor"):
        raise InvalidTypeError(f"{operation}: a Dask client is not an Executor", "pass client.get_executor(pure=False)")
    if executor is not None and not callable(getattr(executor, "submit", None)):
        raise InvalidTypeError(f"{operation}: executor is {executor!r}", "pass a concurrent.futures.Executor")


def run(
    executor: Executor | None, function: Callable[..., Result], tasks: Sequence[tuple[Any, ...]]
) -> Generator[tuple[int, Result], None, None]:
    """Yields each task's index and result as it finishes. Closing the generator cancels or waits for the rest."""
    if executor is None:
        yield from enumerate(function(*task) for task in tasks)
        return
    futures = {}
    try:
        for index, task in enumerate(tasks):
            futures[executor.submit(_Call(function, task))] = index
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        wait([future for future in futures if not future.cancel()])


class _Call:
    """A task whose arguments travel as bytes, and are unpickled only when it runs.

    Unpickling opens the source files. So the scheduler needs no access to them, and on a worker that cannot open them
    the task fails instead of the worker.
    """

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...] | bytes) -> None:
        self.function, self.arguments, self.__name__ = function, arguments, function.__name__.strip("_")

    def __reduce__(self) -> tuple[Any, ...]:
        is_pickled = isinstance(self.arguments, bytes)
        return _Call, (self.function, self.arguments if is_pickled else pickle.dumps(self.arguments))

    def __call__(self) -> Any:
        return self.function(*(pickle.loads(self.arguments) if isinstance(self.arguments, bytes) else self.arguments))
