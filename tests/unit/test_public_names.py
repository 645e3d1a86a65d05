"""The package's root stays small, and quick to import."""

import pkgutil
import subprocess
import sys

import kogen


def test_the_root_has_at_most_five_modules_and_none_hides_a_public_name():
    """Importing `kogen.x` sets the attribute `x`, so a package called `build` would replace the function."""
    found = list(pkgutil.iter_modules(kogen.__path__))
    assert len(["__init__", *(module for module in found if not module.ispkg)]) <= 5
    assert not {module.name for module in found} & set(kogen.__all__)


def test_importing_kogen_and_its_command_loads_no_compiler():
    code = "import sys, kogen.cli; print(*{'numpy', 'pydantic', 'jinja2', 'kogen.compiler'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
