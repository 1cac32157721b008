"""Gives a blocking method an async twin, with the same signature and no second definition."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate

from llamamem.runtime.pools import QUICK, SLOW


def async_twin[S, **P, T](
    method: Callable[Concatenate[S, P], T], *, is_slow: bool = False
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """Runs `method` on a pool's thread. `is_slow` is for work that may take over a second."""
    pool = SLOW if is_slow else QUICK

    @wraps(method)
    async def twin(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await pool.run(method, self, *args, **kwargs)

    twin.__name__ = f"a{method.__name__}"
    return twin
