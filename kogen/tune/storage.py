"""Opens Optuna's storage, and keeps its URL's secrets out of every message."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import filelock
import optuna
import sqlalchemy

from kogen.errors import KogenError
from kogen.io.user_folders import state_home

_WAIT_S = 30
_ATTEMPTS = 3
_TAKE_CONNECT_TIMEOUT = ("psycopg", "psycopg2", "pymysql", "mysqldb")
_EXPECTED = "--storage takes a database URL, such as sqlite:///studies.db or postgresql://user:password@host/kogen"


def state_folder() -> Path:
    return state_home() / "studies"


class Storage:
    """Without a URL, the study called `name` has a SQLite file of its own in the user's folder."""

    def __init__(self, url: str | None, name: str) -> None:
        own = sqlalchemy.URL.create("sqlite", database=str(state_folder() / f"{name}.db"))
        self._url = own if url is None else _parse(url)
        sqlite = self._url.get_backend_name() == "sqlite"
        public = sqlalchemy.URL.create(self._url.drivername, host=self._url.host, port=self._url.port)
        self.shown = str(self._url.database) if sqlite else f"{public}/{self._url.database or ''}"
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with self.reporting():
            if sqlite:
                Path(self.shown).parent.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(f"{self.shown}.lock", timeout=_WAIT_S):
                    self._open(name, {"timeout": _WAIT_S})
            else:
                self._open_shared(name)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except KogenError:
            raise
        except Exception as error:  # Each database's driver has errors of its own.
            raise KogenError(f"cannot use the storage {self.shown}: {self._reason(error)}; check --storage") from None

    def _open(self, name: str, connect: dict[str, int]) -> None:
        database = optuna.storages.RDBStorage(
            self._url.render_as_string(hide_password=False), {"connect_args": connect, "pool_pre_ping": True}
        )
        self.backend = optuna.storages.get_storage(database)
        optuna.create_study(storage=self.backend, study_name=name, direction="minimize", load_if_exists=True)
        self.study_id = self.backend.get_study_id_from_name(name)

    def _open_shared(self, name: str) -> None:
        """Two machines that find a database empty both make its tables, and one of them fails."""
        connect = (
            {"connect_timeout": _WAIT_S // _ATTEMPTS} if self._url.get_driver_name() in _TAKE_CONNECT_TIMEOUT else {}
        )
        for left in reversed(range(_ATTEMPTS)):
            try:
                return self._open(name, connect)
            except sqlalchemy.exc.DBAPIError:
                if not left:
                    raise
                time.sleep(1)

    def _reason(self, error: BaseException) -> str:
        while error.__cause__:
            error = error.__cause__
        reason = f"{error}; install the database's driver" if isinstance(error, ImportError) else str(error)
        given = [value for key, values in self._url.normalized_query.items() if _is_secret(key) for value in values]
        for secret in filter(None, (self._url.password, *given)):
            reason = reason.replace(secret, "***").replace(quote(secret, safe=""), "***")
        return reason.strip().partition("\n")[0] or type(error).__name__


def _is_secret(key: str) -> bool:
    return any(word in key.lower() for word in ("pass", "pwd", "secret", "token", "odbc_connect"))


def _parse(text: str) -> sqlalchemy.URL:
    """Text that is not a URL is never repeated, since no one can say which part of it is the password."""
    try:
        url = sqlalchemy.make_url(text.strip())
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise KogenError(_EXPECTED) from None
    if url.get_backend_name() == "sqlite":
        if url.host or url.username or url.database in (None, "", ":memory:"):
            raise KogenError(_EXPECTED)
    elif url.password is not None and text.count("@") > 1:
        raise KogenError("the URL of --storage has more than one @; in a password, write it as %40")
    return url
