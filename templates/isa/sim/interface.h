// What the simulated machine offers to the simulator's prelude.
namespace sim {
struct Identity { int thread, block, blocks, xcd; char* shared; };
extern Identity* self;

void barrier(int id, int threads, bool waits = true);
void sync_warp();
unsigned permute(unsigned word, int from_lane);
void inner_product(float* dots, const unsigned* x, const unsigned* w, bool fp16);
void mma_16x8x16(float* sums, const unsigned* a, unsigned b0, unsigned b1, bool fp16);
void mfma_16x16x16(float* sums, unsigned long long a, unsigned long long b, bool fp16);
void yield();
unsigned now_ms();
unsigned long long now_host_us();
unsigned now_cycles();

enum class Scope { block, device, system };
void load(void* to, const void* from, unsigned bytes, Scope scope);
void store(void* to, const void* from, unsigned bytes, Scope scope);
void release();
void acquire();
unsigned add(unsigned* to, unsigned amount);

void signal_init(void* signal, int arrivals);
void fence_copies();
void signal_arrive(void* signal);
bool signal_test(const void* signal, unsigned parity);
void copy(void* to, const void* from, unsigned bytes, void* signal);
void signal_expect(void* signal, unsigned bytes);
void copy_expected(void* to, const void* from, unsigned bytes, void* signal);
void prefetch(const void* from, unsigned bytes);
void abort_launch();

struct Wgmma { unsigned long long a, b; int columns; bool transposed, accumulate, fp16; };
void fence_async_shared();
void wgmma_fence();
void wgmma(float* sums, const unsigned* a, Wgmma form);
void wgmma_commit();
void wgmma_wait(int later_groups);

void start_copy(void* to, const void* from);
void commit_copies();
void await_copies(int later_groups);

unsigned short round_to_fp16(float x);
float widen_fp16(unsigned short bits);
}  // namespace sim
