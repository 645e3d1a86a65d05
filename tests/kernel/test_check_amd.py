"""The binary check on gfx942. Each fault is planted in source, a small kernel's or a real one's, and compiled."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
from builds import with_fault

import kogen
from kogen import ToolchainError
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.target import isa
from kogen.toolchain import code_object
from kogen.toolchain.kernels import compile_kernel

SOURCE = """
#define DEVICE __device__ __forceinline__
typedef unsigned u32;
typedef u32 u32x4 __attribute__((ext_vector_type(4)));
typedef u32 u32x2 __attribute__((ext_vector_type(2)));
typedef int i32x4 __attribute__((ext_vector_type(4)));
typedef float f32x4 __attribute__((ext_vector_type(4)));
typedef short i16x4 __attribute__((ext_vector_type(4)));
__device__ u32 load_word(i32x4, int, int, int) __asm("llvm.amdgcn.raw.buffer.load.i32");
__device__ u32x4 load_words(i32x4, int, int, int) __asm("llvm.amdgcn.raw.buffer.load.v4i32");
__device__ void store_word(u32, i32x4, int, int, int) __asm("llvm.amdgcn.raw.buffer.store.i32");
__device__ void store_words(u32x4, i32x4, int, int, int) __asm("llvm.amdgcn.raw.buffer.store.v4i32");
constexpr int kNone = 0, kSc0 = 1, kNt = 2, kSc1 = 16;
constexpr int kPoll = kSc1, kPairPoll = kSc1, kPublish = kSc1, kFirstWeight = kNt, kSecondWeight = kNt;
constexpr int kHostPoll = __HIP_MEMORY_SCOPE_SYSTEM, kHostPublish = __HIP_MEMORY_SCOPE_SYSTEM;
// functions

extern "C" __global__ __launch_bounds__(512) void generate(i32x4 exchange, i32x4 weights, u32* data, u32* host, int n) {
  extern __shared__ u32 shared[];
  const int at = threadIdx.x * 16;
  u32* const mine = data + threadIdx.x;
  u32 x = __hip_atomic_fetch_add(mine, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  while (!__hip_atomic_load(host + threadIdx.x, __ATOMIC_RELAXED, kHostPoll)) {
    const u32x4 a = load_words(weights, at, x, kFirstWeight), b = load_words(weights, at + 8192, x, kSecondWeight);
    while (load_word(exchange, at, 0, kPoll) != x) asm volatile("" ::: "memory");
    const u32x4 w = a ^ b ^ load_words(exchange, at, 64, kPairPoll);
    const i16x4 low = (i16x4)u32x2{w.x, w.y}, high = (i16x4)u32x2{w.z, w.w};
    f32x4 sum = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(low, high, f32x4{}, 0, 0, 0);
    x = __builtin_amdgcn_update_dpp(0, __float_as_int(sum.x + sum.y), 0xb1, 0xf, 0xf, true);
    shared[threadIdx.x] = x;
    __syncthreads();
    x += shared[x % 512];
    // statements
    store_word(x, exchange, at, 0, kPublish);
    store_words(w + x, exchange, at, 128, kSc1);
  }
  __hip_atomic_store(host + 1, x, __ATOMIC_RELAXED, kHostPublish);
}
"""
LOAD = "global_load_dword %0, %2, off"
SECOND_LOAD = "global_load_dword %1, %2, off offset:4"
LDS_READS = ("ds_read_b32 %0, %3", "ds_read_b32 %1, %3 offset:4")


@cache
def real():
    return kogen.build("qwen3-0.6b", target="mi300x")


@cache
def unfenced():
    """For the small kernel. Where one block has a whole head, no fence is needed or allowed."""
    return render(BuildSpec.of("qwen3-0.6b", target="mi300x", knobs={"attention_splits": 1})).schedule


def check(source=SOURCE, warps=4, shared_bytes=4096, **target):
    """Four producer waves come on top of `warps`."""
    schedule = unfenced()
    schedule = replace(
        schedule,
        target=schedule.target.model_copy(update=target),
        grid=replace(schedule.grid, warps=warps),
        shared=replace(schedule.shared, total_bytes=shared_bytes),
        stream=replace(schedule.stream, stage_loads=2),
    )
    return compile_kernel(source, schedule)


def edited(old, new, source=SOURCE):
    assert source.count(old) == 1
    return source.replace(old, new)


def planted(statements, functions=""):
    return edited("// functions", functions, edited("// statements", statements))


def assembly(*lines):
    """%0 and %1 are scratch, %2 is a global address, %3 an LDS address, %4 a uniform address and %5 a scalar."""
    operands = '"=&v"(y), "=&v"(z) : "v"(mine), "v"(at), "s"(host), "s"(n) : "memory", "s40", "s41", "scc"'
    text = "\\n".join(lines)
    return planted(f'u32 y, z; asm volatile("{text}" : {operands}); x += y + z;')


def sole_fault(source=SOURCE, **schedule):
    with pytest.raises(ToolchainError, match="fails the binary check") as raised:
        check(source, **schedule)
    _, *faults = str(raised.value).split("\n  - ")
    assert len(faults) == 1, faults
    return faults[0]


def test_a_sound_kernel_passes_with_its_figures_and_listing():
    compiled = check()
    assert compiled.code.startswith(b"\x7fELF") and "amdgcn-amd-amdhsa--gfx942" in compiled.listing
    assert "v_mfma_f32_16x16x16_bf16" in compiled.listing and "s_endpgm" in compiled.listing
    usage = compiled.usage
    assert usage.compiler.startswith("hiprtc ") and usage.registers > 8 and usage.scalar_registers > 8
    assert (usage.spill_bytes, usage.stack_bytes, usage.scalar_spills, usage.static_shared_bytes) == (0, 0, 0, 0)


@pytest.mark.parametrize("bits", ["kNone", "kSc0", "kSc0 | kSc1", "kSc1 | kNt"])
@pytest.mark.parametrize(("name", "kind"), [("kPoll", "loads"), ("kPairPoll", "loads"), ("kPublish", "stores")])
def test_other_cache_bits_than_sc1_fail(name, kind, bits):
    assert f"buffer {kind} that are n" in sole_fault(edited(f"{name} = kSc1", f"{name} = {bits}"))


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("// statements", "x += load_words(weights, at, 0, kNt)[n % 4];", "it has 3 weight loads"),
        ("kFirstWeight = kNt", "kFirstWeight = kSc1", "it has 1 weight loads"),
        ("kFirstWeight = kNt, kSecondWeight = kNt", "kFirstWeight = kSc1, kSecondWeight = kSc1", "0 weight loads"),
        ("kHostPoll = __HIP_MEMORY_SCOPE_SYSTEM", "kHostPoll = __HIP_MEMORY_SCOPE_AGENT", "make poll_host that"),
        (
            "kHostPublish = __HIP_MEMORY_SCOPE_SYSTEM",
            "kHostPublish = __HIP_MEMORY_SCOPE_AGENT",
            "make publish_host that",
        ),
        ("store_word(x, exchange, at, 0, kPublish)", "*mine = x", "make publish_word that"),
        (
            "__builtin_amdgcn_mfma_f32_16x16x16bf16_1k(low, high, f32x4{}, 0, 0, 0)",
            "(f32x4)(w.xzyw * w.ywxz)",
            "no v_mfma",
        ),
        ("__builtin_amdgcn_update_dpp(0, __float_as_int(sum.x + sum.y), 0xb1, 0xf, 0xf, true)", "sum.x", "no DPP"),
        ("// statements", '__builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");', "buffer_wbl2"),
        ("// statements", '__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");', "buffer_inv"),
        ("// statements", "unsafeAtomicAdd((float*)mine, sum.z);", "global_atomic_add_f32"),
        ("// statements", "volatile u32 table[64]; table[x % 64] = x; x = table[n];", "bytes of stack"),
    ],
)
def test_a_planted_fault_is_named(old, new, fault):
    assert fault in sole_fault(edited(old, new))


def test_a_call_fails():
    function = "__device__ __attribute__((noinline)) u32 triple(u32 x) { return 3 * x; }"
    assert "s_swappc_b64" in sole_fault(planted("x = triple(x);", function))


def test_recursion_fails():
    function = "__device__ u32 walk(u32 x) { return x < 2 ? x : walk(x - 1) * walk(x - 2) + 1; }"
    with pytest.raises(ToolchainError, match="stack has no bound"):
        check(planted("x = walk(x);", function))


def holding(count, constraint="v", start="x"):
    """Keeps `count` registers alive at once."""
    each = f'_Pragma("unroll") for (int i = 0; i < {count}; ++i)'
    make = f'asm volatile("" : "={constraint}"(held[i]) : "{constraint}"({start}));'
    return planted(f'u32 held[{count}]; {each} {make} {each} asm volatile("" :: "{constraint}"(held[i]));')


def test_a_vector_spill_fails_and_names_the_knobs():
    assert "lower warps (now 4), rows" in (fault := sole_fault(holding(300))) and "it spills" in fault


def test_scalar_spills_are_reported_and_pass():
    usage = check(holding(120, "s", "n")).usage
    assert usage.scalar_spills > 0 and (usage.spill_bytes, usage.stack_bytes) == (0, 0)


def test_heads_of_128_need_no_lighter_knobs_and_few_scalar_spills():
    built = real()
    assert "--set" not in built.source.splitlines()[0] and built.resources.scalar_spills < 64
    assert {loop.scalar_spills for loop in built.inner_loops} == {0}


def test_registers_must_fit_the_block():
    assert 128 < check(holding(150)).usage.registers <= 256
    assert "mi300x has 128 for each of 1024 threads" in sole_fault(holding(150), warps=12)


def test_static_and_planned_lds_must_fit_together():
    source = planted("__shared__ u32 more[256]; more[x % 256] = x; __syncthreads(); x = more[n];")
    assert check(source, shared_bytes=65536 - 1024).usage.static_shared_bytes == 1024
    assert "65,537 bytes of shared memory" in sole_fault(source, shared_bytes=65536 - 1023)


def test_waves_of_32_fail(monkeypatch):
    monkeypatch.setattr(isa, "ISAS", [*isa.ISAS, replace(isa.GFX942, architectures="gfx1100")])
    with pytest.raises(ToolchainError, match="waves of 32 lanes, but scheduled for 64"):
        check('extern "C" __global__ void generate() {}', architecture="gfx1100")


@pytest.mark.parametrize(
    "lines",
    [
        (LOAD,),
        (LOAD, "s_waitcnt lgkmcnt(0)"),
        (LOAD, "s_waitcnt vmcnt(1)"),
        (LOAD, SECOND_LOAD, "s_waitcnt vmcnt(1)", "v_mov_b32 %0, %1", "s_waitcnt vmcnt(0)"),
        (LOAD, "v_mov_b32 %0, 0", "s_waitcnt vmcnt(0)"),
        (LOAD, LDS_READS[0], "s_waitcnt vmcnt(0) lgkmcnt(0)"),
        (LOAD, "s_cmp_eq_u32 %5, 0", "s_cbranch_scc1 1f", "s_waitcnt vmcnt(0)", "1:"),
        (LOAD, "s_cmp_eq_u32 %5, 0", "s_cbranch_scc1 1f", SECOND_LOAD, "1:", "s_waitcnt vmcnt(1)", "v_not_b32 %0, %0",
         "s_waitcnt vmcnt(0)"),
        ("1:", "v_mov_b32 %1, %0", LOAD, "s_cmp_eq_u32 %5, 0", "s_cbranch_scc1 1b", "s_waitcnt vmcnt(0)"),
        (LDS_READS[0], "s_waitcnt vmcnt(0)", "v_not_b32 %0, %0"),
        (LDS_READS[0], "s_load_dword s40, %4, 0", "s_waitcnt lgkmcnt(1)", "v_mov_b32 %1, %0", "s_waitcnt lgkmcnt(0)"),
        ("s_load_dword s40, %4, 0", "s_load_dword s41, %4, 4", "s_waitcnt lgkmcnt(1)", "v_mov_b32 %0, s40",
         "s_waitcnt lgkmcnt(0)"),
        ("flat_load_dword %0, %2", "s_waitcnt vmcnt(0)", "v_not_b32 %0, %0"),
        ("global_atomic_add %0, %2, %3, off sc0",),
    ],
    ids=[
        "no wait", "wrong counter", "count too high", "younger load", "overwritten", "two queues", "wait skipped",
        "count holds on one path", "round a loop", "LDS", "scalar load counted", "scalar out of order", "flat",
        "atomic",
    ],
)  # fmt: skip
def test_a_load_without_its_wait_fails(lines):
    assert "before its s_waitcnt" in sole_fault(assembly(*lines))


@pytest.mark.parametrize(
    "lines",
    [
        (LOAD, "s_waitcnt vmcnt(0)"),
        (LOAD, SECOND_LOAD, "s_waitcnt vmcnt(1)", "v_not_b32 %0, %0", "s_waitcnt vmcnt(0)"),
        (LOAD, "global_store_dword %2, %3, off", "s_waitcnt vmcnt(1)"),
        (LOAD, LOAD, "s_waitcnt vmcnt(0)"),
        (*LDS_READS, "s_waitcnt lgkmcnt(1)", "v_not_b32 %0, %0", "s_waitcnt lgkmcnt(0)"),
        ("s_load_dword s40, %4, 0", "s_waitcnt lgkmcnt(0)", "v_mov_b32 %0, s40"),
    ],
    ids=["wait", "older load", "a store counts", "reloaded", "LDS", "scalar"],
)
def test_a_load_with_its_wait_passes(lines):
    assert lines[0].split()[0] in check(assembly(*lines)).listing


def test_a_long_branch_is_no_call_and_is_followed():
    padding = "\\n".join(["s_nop 0"] * 64)
    far = f'_Pragma("unroll") for (int i = 0; i < 600; ++i) asm volatile("{padding}");'
    assert "s_setpc_b64" in check(planted(f"if (n) {{ {far} }}")).listing
    load = 'u32 y; asm volatile("global_load_dword %0, %1, off" : "=v"(y) : "v"(mine));'
    wait = 'asm volatile("s_waitcnt vmcnt(0)");'
    use = 'asm volatile("v_not_b32 %0, %1" : "=v"(x) : "v"(y));'
    assert "before its s_waitcnt" in sole_fault(planted(f"{load} if (n) {{ {wait} {far} }} {use}"))


REAL_FAULTS = [
    ("poll_word", "return gcn::clobber(), gcn::buffer_load_dword<kSc0>(from, 4 * at);", "neither polls"),
    ("poll", "return gcn::clobber(), gcn::buffer_load_dwordx4<0>(from, 4 * at);", "neither polls"),
    ("publish_word", "gcn::buffer_store_dword<0>(to, 4 * at, word), gcn::clobber();", "not publishes"),
    ("publish_pairs", "gcn::buffer_store_dwordx4<kSc0>(to, 4 * at, w), gcn::clobber();", "not publishes"),
    ("poll", "return gcn::clobber(), gcn::buffer_load_dwordx4<kNt>(from, 4 * at);", "make poll that"),
    ("poll_word", "return gcn::clobber(), from[at];", "make poll_word that"),
    ("poll", "return gcn::clobber(), *(const Words*)(from + at);", "make poll that"),
    ("poll_host", "return gcn::clobber(), *from;", "make poll_host that"),
    ("publish_word", "to[at] = word, gcn::clobber();", "make publish_word that"),
    ("publish_pairs", "*(Words*)(to + at) = w, gcn::clobber();", "make publish_pairs that"),
    ("publish_host", "*to = word;", "make publish_host that"),
    ("load_constant", 'gcn::Vector w; asm volatile("global_load_dwordx4 %0, %1, off" : "=v"(w) : "v"(from));'
                      "return {u32(opaque(w.x + 1)), w.y, w.z, w.w};", "before its s_waitcnt"),
]  # fmt: skip


@pytest.mark.parametrize(("function", "body", "fault"), REAL_FAULTS)
@pytest.mark.full
def test_a_fault_in_any_one_function_of_a_real_kernel_fails(function, body, fault):
    source = with_fault(real().source, rf"(DEVICE \w+ {function}\([^)]*\) {{).*", rf"\1 {body} }}")
    with pytest.raises(ToolchainError, match=fault):
        compile_kernel(source, real().schedule)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("publish_word(to.words, to.to_write(index, copy),", "store_own(to.words + to.to_write(index, copy),"),
        ("poll_word(from.words, from.to_read(word))", "load_own(from.words + from.to_read(word))"),
        ("poll(from.words, from.to_read(word))", "load_own((Words*)(from.words + from.to_read(word)))"),
    ],
)
@pytest.mark.full
def test_an_exchange_that_goes_round_the_prelude_fails(old, new):
    with pytest.raises(ToolchainError, match="makes no access with a scope"):
        compile_kernel(edited(old, new, real().source), real().schedule)


@pytest.mark.full
def test_two_threads_read_the_same_metadata():
    code = kogen.build("qwen3-0.6b", "mi300x").binary
    expected = code_object.kernels(code)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(code_object.kernels, [code] * 200)) == [expected] * 200
