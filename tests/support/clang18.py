"""clang 18 in the place of hiprtc. AMD builds its ROCm 6.2 and 6.3 on that release, and conda-forge builds on 19.

It is fetched once, beside ROCm. It reads the header of the real hiprtc, but not that one's device libraries, whose
bitcode is too new. Those come out of an older code object manager, which running this file asks for them.
"""

import ctypes
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import filelock

from kogen.errors import ToolchainError
from kogen.toolchain import fetching, hiprtc, rocm
from kogen.toolchain.cache import Binary, cached, file_identity

PACKAGES = ["clang-18 ==18.1.8 default*", "lld ==18.1.8", "rocm-comgr ==6.1.0"]
ADD_DEVICE_LIBRARIES, LANGUAGE_HIP, BITCODE = 3, 4, 6  # From amd_comgr.h of that release.
AS_HIPRTC = "-x hip --offload-device-only --no-gpu-bundle-output -nogpuinc -nogpulib -D__HIPCC_RTC__ -w"


@cache
def fetched():
    folder = rocm.fetched_folder().with_name("clang-18")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / rocm.COMPLETE_MARK).exists():
            fetching.install_packages(PACKAGES, folder, fetching.CHANNEL, lambda done, total: None)
            subprocess.run([sys.executable, __file__, folder], check=True)  # It loads an LLVM of its own.
            (folder / rocm.COMPLETE_MARK).touch()
    return folder


def compile_hip(source, architecture):
    """As `hiprtc.compile_hip`."""
    rocm.require_rocm()
    from rocm.comgr.hiprtc_header import get_hiprtc_runtime_header

    clang = fetched() / "bin/clang-18"
    command = [str(clang), f"--offload-arch={architecture}", *AS_HIPRTC.split(), *hiprtc.OPTIONS]
    for library in sorted((fetched() / "bitcode").iterdir()):
        command += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(library)]

    def run():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "kernel.hip").write_text(source)
            (folder / "hiprtc_runtime.h").write_text(get_hiprtc_runtime_header())
            files = ["-include", "hiprtc_runtime.h", "kernel.hip", "-o", "kernel.hsaco"]
            done = subprocess.run([*command, *files], cwd=folder, capture_output=True, text=True, timeout=500)
            if done.returncode:
                raise ToolchainError(f"clang 18 could not compile the kernel:\n{done.stderr[:2000]}")
            return Binary((folder / "kernel.hsaco").read_bytes(), done.stderr)

    return cached((file_identity(clang), hiprtc.identity(), *command, source), run)


def save_device_libraries(folder):
    comgr = ctypes.CDLL(str(folder / "lib/libamd_comgr.so"))

    def call(name, *arguments):
        assert getattr(comgr, f"amd_comgr_{name}")(*arguments) == 0, name

    def result_of(name, *arguments):
        result = ctypes.c_uint64()
        call(name, *arguments, ctypes.byref(result))
        return result

    def read(name, data):
        size = ctypes.c_size_t()
        call(name, data, ctypes.byref(size), None)
        content = ctypes.create_string_buffer(size.value)
        call(name, data, ctypes.byref(size), content)
        return content.raw

    action, nothing, libraries = map(result_of, ("create_action_info", "create_data_set", "create_data_set"))
    call("action_info_set_isa_name", action, f"{hiprtc.ISA_PREFIX}gfx942".encode())
    call("action_info_set_language", action, LANGUAGE_HIP)
    options = (ctypes.c_char_p * 2)(b"code_object_v5", b"wavefrontsize64")
    call("action_info_set_option_list", action, options, ctypes.c_size_t(len(options)))
    call("do_action", ADD_DEVICE_LIBRARIES, action, nothing, libraries)
    (folder / "bitcode").mkdir()
    for index in range(result_of("action_data_count", libraries, BITCODE).value):
        data = result_of("action_data_get_data", libraries, BITCODE, ctypes.c_size_t(index))
        # They are linked in order, and each needs only those after it.
        name = f"{index:02}-{read('get_data_name', data).decode().strip(chr(0))}"
        (folder / "bitcode" / name).write_bytes(read("get_data", data))


if __name__ == "__main__":
    save_device_libraries(Path(sys.argv[1]))
