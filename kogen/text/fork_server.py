"""The program of the fork server; see `processes`. Its standard input is its socket."""

import os
import sys

from kogen.io.processes import parent_connection

# transformers imports these if they are installed. PyTorch takes seconds, and mistral_common ignores chat templates.
_HIDDEN = ("torch", "torchvision", "torchaudio", "mistral_common")


def main() -> None:
    connection = parent_connection()
    sys.modules.update(dict.fromkeys(_HIDDEN))  # type: ignore[arg-type]
    from kogen.text.processes import serve_forks
    from kogen.text.worker import serve_loader

    serve_forks(connection, serve_loader)
    os._exit(0)  # Tearing down transformers' modules would take a third of a second.


if __name__ == "__main__":
    main()
