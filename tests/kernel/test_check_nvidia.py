"""The binary check on NVIDIA. Each fault is planted in a real kernel's source, and NVRTC compiles it."""

import re
from dataclasses import replace

import pytest
from combinations import in_turn

import kogen
from kogen import ToolchainError
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.target.isa import isa_of
from kogen.toolchain import nvdisasm, nvrtc
from kogen.toolchain.check import sass
from kogen.toolchain.check.accessors import find_accessors
from kogen.toolchain.kernels import compile_kernel, compile_source

ACCESSORS = ("poll_word", "poll", "poll_pairs", "poll_host", "publish_word", "publish_pairs", "publish_host")
BLACKWELL = ("sm_100a", pytest.param("sm_120a", marks=pytest.mark.full))
SMALL = """
#define DEVICE __device__ __forceinline__
typedef unsigned u32;
DEVICE u32 poll(const u32* from) {
  u32 word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}
DEVICE void publish(u32* to, u32 word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}
// functions
extern "C" __global__ void generate(u32* data, u32 n) {
  extern __shared__ __align__(16) u32 shared[];
  const u32 address = u32(__cvta_generic_to_shared(shared));
  u32 x;
  while (!(x = poll(data + threadIdx.x))) {}
  // statements
  publish(data, x);
}
"""


@pytest.fixture(scope="module")
def built():
    return kogen.build("qwen3-0.6b", target="h200")


@pytest.fixture(scope="module")
def unfenced():
    """For the small kernels. Where one block has a whole head, no fence is needed or allowed."""
    return render(BuildSpec.of("qwen3-0.6b", target="h200", knobs={"attention_splits": 1})).schedule


def planted(statements, functions=""):
    return SMALL.replace("// statements", statements).replace("// functions", functions)


def sole_fault(source, schedule):
    with pytest.raises(ToolchainError, match="fails the binary check") as raised:
        compile_kernel(source, schedule)
    _, *faults = str(raised.value).split("\n  - ")
    assert len(faults) == 1, faults
    return faults[0]


def on(schedule, architecture):
    return replace(schedule, target=schedule.target.model_copy(update={"architecture": architecture}))


def weakened(source, name, spelling):
    (accessor,) = (one for one in find_accessors(source) if one.name == name)
    body, count = re.subn(r"\.relaxed\.(gpu|sys)\.global", spelling, accessor.body)
    assert count and source.count(accessor.body) == 1
    return source.replace(accessor.body, body)


def test_every_poll_and_publish_of_the_prelude_is_known(built):
    assert {one.name for one in find_accessors(built.source)} == set(ACCESSORS)


@pytest.mark.parametrize("name", ACCESSORS)
@pytest.mark.full
def test_a_narrower_scope_in_any_one_function_fails(built, name):
    narrower = ".relaxed.gpu.global" if name.endswith("_host") else ".relaxed.cta.global"
    assert f"accesses of {name} that are not STRONG" in sole_fault(
        weakened(built.source, name, narrower), built.schedule
    )


@pytest.mark.full
@pytest.mark.parametrize(("name", "spelling"), in_turn(ACCESSORS, [".global", ".global.cg"]))
def test_a_weak_access_in_any_one_function_fails(built, name, spelling):
    assert re.search(rf"\b{name}\b", sole_fault(weakened(built.source, name, spelling), built.schedule))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90a", *BLACKWELL])
@pytest.mark.parametrize("spelling", [".global", ".global.cg", ".relaxed.cta.global", ".volatile.global"])
@pytest.mark.parametrize("name", ["poll", "publish"])
def test_other_accesses_fail_on_every_architecture(unfenced, name, spelling, architecture):
    assert "relaxed.gpu`" in sole_fault(weakened(SMALL, name, spelling), on(unfenced, architecture))


@pytest.mark.parametrize("load", ["*from", "__ldcg(from)", "*(const volatile u32*)from"])
def test_a_poll_written_in_cpp_fails(unfenced, load):
    source = re.sub(r'asm volatile\("ld.*', f"word = {load};", SMALL)
    with pytest.raises(ToolchainError, match=r"poll .*`ld\.relaxed\.gpu`"):
        compile_kernel(source, unfenced)


def test_a_kernel_whose_polls_cannot_be_found_fails(unfenced):
    assert "no instruction comes from a function named poll" in sole_fault(SMALL.replace("poll", "peek"), unfenced)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", *BLACKWELL])
@pytest.mark.parametrize(
    ("statements", "fault"),
    [
        ("__threadfence();", "fences wider than a block"),
        ("__threadfence_system();", "fences wider than a block"),
        ('asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(x) : "l"(data) : "memory");', "CCTL.IVALL"),
        ('asm volatile("st.release.gpu.u32 [%1], %0;" :: "r"(x), "l"(data + 9) : "memory");', "MEMBAR"),
        ("volatile u32 table[64]; table[x % 64] = x; x = table[n];", "256 bytes of stack"),
        ("x = ((unsigned long long)x << 32 | n) / ((unsigned long long)n << 20 | x);", "calls: 1 found"),
        ('asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address), "l"(data));', "nothing waits"),
    ],
)
def test_a_planted_fault_is_named(unfenced, architecture, statements, fault):
    assert fault in sole_fault(planted(statements), on(unfenced, architecture))


def test_a_call_fails(unfenced):
    source = planted("x = triple(x);", "__device__ __noinline__ u32 triple(u32 x) { return 3 * x; }")
    assert "triple" in sole_fault(source, unfenced)


def test_only_consumers_may_call_a_shared_copy(unfenced):
    functions = "__device__ __noinline__ u32 call_check_wait(u32 x) { return 3 * x; }\n"
    compile_kernel(planted("x = call_check_wait(x);", functions), unfenced)
    functions += "__device__ __forceinline__ void fill_ring(u32* b) { *b = call_check_wait(*b); }"
    assert "call_check_wait" in sole_fault(
        planted("u32* b = data; if (x > n) return fill_ring(b);", functions), unfenced
    )


def tma_copy(space):
    copy = f"cp.async.bulk.{space}.global.mbarrier::complete_tx::bytes [%0+16], [%1], 64, [%0];"
    return planted(f'asm volatile("{copy}" :: "r"(address), "l"(data));')


@pytest.mark.parametrize("architecture", ["sm_90a", *BLACKWELL])
def test_a_tma_copy_that_nothing_waits_for_fails(unfenced, architecture):
    assert "UBLKCP" in sole_fault(tma_copy(isa_of(architecture).on_card.copy_space), on(unfenced, architecture))


def test_a_copy_to_a_cluster_is_a_call_on_sm_120(unfenced):
    with pytest.raises(ToolchainError, match="calls: "):
        compile_kernel(tma_copy("shared::cluster"), on(unfenced, "sm_120a"))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90a", *BLACKWELL])
def test_order_within_a_block_and_awaited_copies_pass(unfenced, architecture):
    statements = """
      asm volatile("cp.async.cg.shared.global [%0+16], [%1], 16; cp.async.wait_all;" :: "r"(address), "l"(data));
      asm volatile("red.release.cta.shared.add.u32 [%0], 1;" :: "r"(address) : "memory");
      do asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(x) : "r"(address) : "memory"); while (x < n);
      if (x > 7) x = __shfl_xor_sync(~0u, x, 1);
    """
    assert "MEMBAR.ALL.CTA" in compile_kernel(planted(statements), on(unfenced, architecture)).listing


def test_a_spill_fails_and_names_the_knobs(unfenced):
    each = '_Pragma("unroll") for (int i = 0; i < 300; ++i)'
    source = planted(f"u32 held[300]; {each} held[i] = poll(data + i); {each} publish(data + i, held[i]);")
    with pytest.raises(
        ToolchainError, match=r"it spills [\d,]+ bytes .* lower warps \(now 8\), rows .* held_fragments"
    ):
        compile_kernel(source, unfenced)


def test_registers_must_fit_the_block(built):
    target = built.schedule.target
    smaller = target.model_copy(update={"compute": target.compute.model_copy(update={"registers_per_sm": 32768})})
    fault = sole_fault(built.source, replace(built.schedule, target=smaller))
    assert f"takes {built.resources.registers} registers, but h200 has 85" in fault


def test_static_and_planned_shared_memory_must_fit_together(unfenced):
    source = planted("__shared__ u32 more[256]; more[x % 256] = x; __syncthreads(); x = more[n];")

    def planning(size):
        return replace(unfenced, shared=replace(unfenced.shared, total_bytes=size))

    assert compile_kernel(source, planning(232_448 - 1024)).usage.static_shared_bytes == 1024
    assert "232,449 bytes of shared memory" in sole_fault(source, planning(232_448 - 1023))


@pytest.mark.full
def test_line_tables_leave_the_code_as_it_is(built, monkeypatch):
    def instructions():
        listing = nvdisasm.disassemble(compile_source(built.source, "sm_90a").code)
        return sass.parse(listing)

    with_lines = instructions()
    monkeypatch.setattr(nvrtc, "_LINE_TABLES", "-DNO_LINE_TABLES")
    without = instructions()
    assert with_lines[0].lines and not without[0].lines
    assert [replace(one, lines=()) for one in with_lines] == without


def test_the_binary_does_not_depend_on_the_working_folder(tmp_path, monkeypatch):
    codes = []
    for name in ("one", "another"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setenv("KOGEN_CACHE", "cache")
        codes.append(compile_source(SMALL, "sm_90a").code)
    assert codes[0] == codes[1]


@pytest.mark.parametrize("rows", [1, 2])
def test_a_kernel_whose_blocks_share_a_cache_must_fence(built, unfenced, rows):
    several = built.schedule if rows == 1 else replace(unfenced, grid=replace(unfenced.grid, rows=rows))
    with pytest.raises(ToolchainError, match="0 fences wider than a block, but sharing the KV cache takes 4"):
        compile_kernel(SMALL, several)
    compile_kernel(
        planted('for (int i = 0; i < 2; ++i) { asm volatile("fence.acq_rel.gpu;"); data[x + i] = i; }'), several
    )
