"""compute-sanitizer finds no access outside an allocation, and does find one that is planted."""

import shutil
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.alone,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

# The sanitizer slows a kernel down so much that its own waits would end it.
SCRIPT = """
import sys
import kogen
from kogen.compiler import pipeline
from kogen.runtime import launcher

launcher.TIMEOUT_S = 120.0
if sys.argv[2] == "planted":
    def planted(*given, render=pipeline.render_kernel):
        before, after = render(*given).split("return cache + ")
        return f"{before}return cache - 256 + {after}"
    pipeline.render_kernel = planted
with kogen.load(sys.argv[1], device="cuda", context=40, knobs={"blocks": 4}, batch=2) as engine:
    print(len(engine.generate(list(range(30)), 10, temperature=0.8, top_k=5, top_p=0.9, seed=1).token_ids))
    print([len(reply.token_ids) for reply in engine.generate_batch([[1, 2, 3], [4] * 9], max_tokens=4)])
"""


def memcheck(folder, how):
    tool = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "9", "--report-api-errors", "no"]
    tool += ["--padding", "256"]  # Else the bytes before an allocation may be its neighbour's.
    return subprocess.run(
        [*tool, sys.executable, "-c", SCRIPT, folder, how], capture_output=True, text=True, timeout=280
    )


@pytest.mark.parametrize("case", ["llama", "qwen3-moe", "deepseek-v4"])
def test_memcheck_is_clean_up_to_the_end_of_the_context(tiny, case):
    result = memcheck(tiny(case), "sound")
    assert result.returncode == 0 and "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout + result.stderr
    assert "10\n[4, 4]\n" in result.stdout


def test_memcheck_finds_an_access_before_the_cache(tiny):
    result = memcheck(tiny("llama"), "planted")
    assert result.returncode != 0 and "Invalid __global__" in result.stdout, result.stdout + result.stderr
