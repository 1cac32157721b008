"""`session.state`: a mapping of JSON values that lives in the store."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from llamamem.errors import InputError
from llamamem.records.codec import storable_json
from llamamem.repository.lists import STATE, Change
from llamamem.repository.retrying import until_committed
from llamamem.repository.session_log import SessionLog
from llamamem.runtime.twins import async_twin
from llamamem.stores.contract import Version


class SessionState(MutableMapping[str, Any]):
    """Assigning a key saves it. Values are copies: after changing one in place, assign it again."""

    def __init__(self, log: SessionLog) -> None:
        self._log, self._list = log, STATE.of(log.session_id)

    def copy(self) -> dict[str, Any]:
        """All of it, as of one moment."""
        return self._load()[1]

    def update(self, other: Any = (), /, **values: Any) -> None:
        """Save several keys in one write."""
        values = dict(other, **values)
        if not all(isinstance(key, str) for key in values):
            raise InputError("a state key must be a string")
        storable = storable_json(values)
        self._change(lambda state: state.update(storable))

    def clear(self) -> None:
        """Remove every key, in one write."""
        self._change(dict.clear)

    acopy = async_twin(copy)
    aupdate = async_twin(update)
    aclear = async_twin(clear)

    def __getitem__(self, key: str) -> Any:
        return self.copy()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        self._change(lambda state: state.pop(key))

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __repr__(self) -> str:
        return repr(self.copy())

    def _load(self) -> tuple[Version, dict[str, Any]]:
        version, records = self._log.repository.read(self._log.owner, self._list)
        return version, next(iter(records), {})

    def _change(self, edit: Callable[[dict[str, Any]], object]) -> None:
        repository, owner = self._log.repository, self._log.owner

        def attempt() -> None:
            version, state = self._load()
            edit(state)
            if state or version.length:
                repository.commit(owner, Change(self._list, [state] if state else [], 0, version))
            if version.length and not state:
                repository.tidy(owner)

        until_committed(attempt)
