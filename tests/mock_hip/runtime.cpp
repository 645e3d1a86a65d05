// A stand-in for libamdhip64.so: up to 8 GPUs whose memory is the host's, and whose kernels are the test's callbacks.
// It takes every liberty that HIP may take: work waits for a flush, and copies touch the host's memory late.
// A call that HIP would accept, but that could block without a limit or go wrong unseen, is a complaint.
#if __has_include(<hip/hip_runtime_api.h>)
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>  // The compiler then checks each signature below against AMD's.
#else
#include "declarations.h"
#endif

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

static_assert(sizeof(hipDeviceProp_tR0600) == 1472, "the size that the R0600 symbols fix");

constexpr int kMostDevices = 8;

// The test sets and reads this; machine.py has the same layout.
struct Mock {
  char name[64], architecture[64], complaint[128];
  int start_status, cus, cooperative, live, devices;
  // For each device, a bit for each peer: it has no link there, enabling access fails, and access is enabled.
  unsigned unlinked[kMostDevices], refused[kMostDevices], enabled[kMostDevices];
  size_t memory_bytes;
  size_t (*argument_bytes)(const char* kernel);  // 0 if there is no such kernel.
  int (*run)(const char* kernel, const void* argument, unsigned blocks, unsigned threads, unsigned lds, int together);
} mock;

struct ihipStream_t {
  std::deque<std::function<int()>> queued;
  int device, kernels = 0;
  bool running = false, synchronized = true;
  hipError_t fault = hipSuccess;
  unsigned followed = 0;  // A bit for each device whose plain memory an event has made visible to it.
};
// One record of an event. A wait keeps the one that was the latest at its call.
struct Record {
  bool reached = false;
  unsigned covered = 0;
};
struct ihipEvent_t {
  int device;
  std::shared_ptr<Record> latest;
};
struct ihipModuleSymbol_t {
  std::string name;
  int device;
};
struct ihipModule_t {
  int device;
  std::deque<ihipModuleSymbol_t> functions;
};

namespace {

constexpr int kThreadsPerBlock = 1024, kThreadsPerCu = 2048, kLdsBytes = 65536, kRegisters = 96;
using Lock = std::lock_guard<std::mutex>;
std::mutex mutex;
std::condition_variable recorded;
struct Allocation {
  size_t size;
  int device;
  bool fine_grained;
};
std::map<char*, Allocation> allocations;
std::set<void*> mapped;
std::set<hipStream_t> streams;
size_t used_bytes[kMostDevices];
thread_local int current;  // In a stream's thread, the stream's device.
thread_local hipError_t last_error;

hipError_t fail(hipError_t error) { return last_error = error; }

void complain(const char* call, const char* what) {
  std::snprintf(mock.complaint, sizeof mock.complaint, "%s %s", call, what);
}

bool exists(int device) { return device >= 0 && device < mock.devices; }

void expect_device(const char* call, int device) {
  if (current != device) complain(call, "on another device");
}

// Calls that give something back may wait for every device. Copies wait for their own.
void expect_no_kernel(const char* call, hipStream_t only = nullptr) {
  for (hipStream_t stream : streams)
    if (stream->kernels && (!only || stream->device == only->device)) complain(call, "would block until a kernel ends");
}

const Allocation* allocated(void* address, size_t size) {
  char* first = static_cast<char*>(address);
  auto found = allocations.upper_bound(first);
  if (found == allocations.begin()) return nullptr;
  --found;
  return first + size <= found->first + found->second.size ? &found->second : nullptr;
}

hipError_t allocate(void** address, size_t size, bool fine_grained) {
  Lock lock(mutex);
  *address = nullptr;
  if (!size) return hipSuccess;
  if (size > mock.memory_bytes - used_bytes[current]) return fail(hipErrorOutOfMemory);
  *address = std::memset(std::malloc(size), 0xff, size);
  allocations[static_cast<char*>(*address)] = {size, current, fine_grained};
  used_bytes[current] += size;
  return ++mock.live, hipSuccess;
}

hipError_t enqueue(hipStream_t stream, std::function<int()> work) {
  if (!streams.count(stream)) return fail(hipErrorInvalidHandle);
  if (stream->fault) return fail(stream->fault);
  expect_device("work for a stream", stream->device);
  stream->synchronized = false;
  stream->queued.push_back(std::move(work));
  return hipSuccess;
}

void work_through(hipStream_t stream) {
  std::unique_lock<std::mutex> lock(mutex);
  current = stream->device;
  while (!stream->queued.empty()) {
    auto work = std::move(stream->queued.front());
    stream->queued.pop_front();
    lock.unlock();
    int failed = work();
    lock.lock();
    if (failed) stream->fault = hipErrorIllegalAddress;
  }
  stream->running = false;
}

hipError_t copy(const char* call, void* to, const void* from, void* on_device, size_t size, hipStream_t stream) {
  Lock lock(mutex);
  expect_no_kernel(call, stream);
  if (!allocated(on_device, size)) return fail(hipErrorInvalidValue);
  expect_device(call, allocated(on_device, size)->device);
  return enqueue(stream, [=] { return std::memcpy(to, from, size), 0; });
}

int blocks_per_cu(int threads, size_t lds) {
  return std::min<size_t>(kThreadsPerCu / threads, lds ? kLdsBytes / lds : kThreadsPerCu);
}

hipError_t launch(hipFunction_t function, unsigned blocks, unsigned threads, bool flat, unsigned lds,
                  hipStream_t stream, void** parameters, bool together) {
  const std::string name = function->name;
  const size_t size = mock.argument_bytes(name.c_str());
  Lock lock(mutex);
  expect_device("a launch", function->device);
  if (!flat || !blocks || !threads || threads > kThreadsPerBlock || lds > kLdsBytes || !parameters)
    return fail(hipErrorInvalidValue);
  if (together && int(blocks) > mock.cus * blocks_per_cu(threads, lds)) return fail(hipErrorCooperativeLaunchTooLarge);
  const std::vector<char> argument(static_cast<char*>(parameters[0]), static_cast<char*>(parameters[0]) + size);
  hipError_t status = enqueue(stream, [=] {
    int failed = mock.run(name.c_str(), argument.data(), blocks, threads, lds, together);
    Lock lock(mutex);
    --stream->kernels;
    return failed;
  });
  if (status == hipSuccess) ++stream->kernels;
  return status;
}

}  // namespace

extern "C" {

// For a kernel: whether its device may use this word. Plain memory of a peer must have been synchronized, or
// followed through events.
int mock_may_use(void* address) {
  Lock lock(mutex);
  const Allocation* found = allocated(address, 4);
  if (!found || found->device == current) return found != nullptr;
  if (!(mock.enabled[current] >> found->device & 1)) return false;
  for (hipStream_t stream : streams)
    if (stream->device == current && stream->followed >> found->device & 1) return true;
  for (hipStream_t stream : streams)
    if (stream->device == found->device && !stream->synchronized && !found->fine_grained) return false;
  return true;
}

hipError_t hipGetLastError() {
  hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}

hipError_t hipGetDeviceCount(int* count) {
  *count = mock.start_status ? 0 : mock.devices;
  return mock.start_status ? fail(hipError_t(mock.start_status)) : hipSuccess;
}

hipError_t hipGetDevice(int* device) { return *device = current, hipSuccess; }

hipError_t hipSetDevice(int device) {
  if (!exists(device)) return fail(hipErrorInvalidDevice);
  return current = device, hipSuccess;
}

hipError_t hipDeviceCanAccessPeer(int* can, int device, int peer) {
  if (!exists(device) || !exists(peer)) return fail(hipErrorInvalidDevice);
  return *can = device != peer && !(mock.unlinked[device] >> peer & 1), hipSuccess;
}

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  Lock lock(mutex);
  if (flags) return fail(hipErrorInvalidValue);
  if (!exists(peer) || peer == current || (mock.unlinked[current] | mock.refused[current]) >> peer & 1)
    return fail(hipErrorInvalidDevice);
  if (mock.enabled[current] >> peer & 1) return fail(hipErrorPeerAccessAlreadyEnabled);
  return mock.enabled[current] |= 1u << peer, hipSuccess;
}

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* found, int device) {
  if (!exists(device)) return fail(hipErrorInvalidDevice);
  *found = {};
  std::strcpy(found->name, mock.name);
  std::strcpy(found->gcnArchName, mock.architecture);
  found->totalGlobalMem = mock.memory_bytes;
  found->sharedMemPerBlock = kLdsBytes;
  found->maxThreadsPerBlock = kThreadsPerBlock;
  found->clockRate = 2100000;
  found->multiProcessorCount = mock.cus;
  found->l2CacheSize = 4 << 20;
  found->cooperativeLaunch = mock.cooperative;
  return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  Lock lock(mutex);
  if (flags != hipStreamNonBlocking) complain(__func__, "would wait for the null stream");
  streams.insert(*stream = new ihipStream_t);
  (*stream)->device = current;
  return ++mock.live, hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  Lock lock(mutex);
  expect_no_kernel(__func__);
  if (!streams.erase(stream)) return complain(__func__, "of no stream"), fail(hipErrorInvalidHandle);
  return --mock.live, hipSuccess;
}

hipError_t hipStreamQuery(hipStream_t stream) {
  Lock lock(mutex);
  if (!streams.count(stream)) return fail(hipErrorInvalidHandle);
  if (!stream->running && !stream->queued.empty()) {
    stream->running = true;
    std::thread(work_through, stream).detach();
  }
  return stream->running ? fail(hipErrorNotReady) : stream->fault ? fail(stream->fault) : hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  Lock lock(mutex);
  if (!streams.count(stream)) return fail(hipErrorInvalidHandle);
  if (stream->running || !stream->queued.empty()) complain(__func__, "would block until the work ends");
  stream->followed = 0;
  return stream->synchronized = true, hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  Lock lock(mutex);
  if (flags & ~hipEventDisableTiming) complain(__func__, "may leave out the fences");
  *event = new ihipEvent_t{current, nullptr};
  return ++mock.live, hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) {
  Lock lock(mutex);
  delete event;
  return --mock.live, hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  Lock lock(mutex);
  expect_device(__func__, event->device);
  return enqueue(stream, [stream, record = event->latest = std::make_shared<Record>()] {
    Lock lock(mutex);
    *record = {true, stream->followed | 1u << stream->device};
    return recorded.notify_all(), 0;
  });
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  Lock lock(mutex);
  if (flags) return fail(hipErrorInvalidValue);
  if (!event->latest) return complain(__func__, "waits for nothing"), hipSuccess;
  return enqueue(stream, [stream, record = event->latest] {
    std::unique_lock<std::mutex> lock(mutex);
    recorded.wait(lock, [&] { return record->reached; });
    return stream->followed |= record->covered, 0;
  });
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  Lock lock(mutex);
  *free = mock.memory_bytes - used_bytes[current], *total = mock.memory_bytes;
  return hipSuccess;
}

hipError_t hipMalloc(void** address, size_t size) { return allocate(address, size, false); }

hipError_t hipExtMallocWithFlags(void** address, size_t size, unsigned flags) {
  if (flags != hipDeviceMallocDefault && flags != hipDeviceMallocUncached) complain(__func__, "may give cached memory");
  return allocate(address, size, flags != hipDeviceMallocDefault);
}

hipError_t hipFree(void* address) {
  Lock lock(mutex);
  expect_no_kernel(__func__);
  auto found = allocations.find(static_cast<char*>(address));
  if (found == allocations.end()) return complain(__func__, "of no allocation"), fail(hipErrorInvalidValue);
  expect_device(__func__, found->second.device);
  used_bytes[found->second.device] -= found->second.size;
  allocations.erase(found);
  std::free(address);
  return --mock.live, hipSuccess;
}

hipError_t hipHostMalloc(void** address, size_t size, unsigned flags) {
  Lock lock(mutex);
  if (flags != (hipHostMallocMapped | hipHostMallocCoherent)) complain(__func__, "may give coarse-grained memory");
  mapped.insert(*address = std::calloc(size, 1));
  return ++mock.live, hipSuccess;
}

hipError_t hipHostGetDevicePointer(void** address, void* host, unsigned flags) {
  Lock lock(mutex);
  if (flags || !mapped.count(host)) return fail(hipErrorInvalidValue);
  return *address = host, hipSuccess;
}

hipError_t hipHostRegister(void* host, size_t, unsigned flags) {
  Lock lock(mutex);
  expect_no_kernel(__func__);
  if (flags != (hipHostRegisterPortable | hipHostRegisterMapped)) complain(__func__, "may give coarse-grained memory");
  mapped.insert(host);
  return ++mock.live, hipSuccess;
}

hipError_t hipHostUnregister(void* host) {
  Lock lock(mutex);
  expect_no_kernel(__func__);
  if (!mapped.erase(host)) return complain(__func__, "of no mapped memory"), fail(hipErrorInvalidValue);
  return --mock.live, hipSuccess;
}

hipError_t hipHostFree(void* host) {
  Lock lock(mutex);
  expect_no_kernel(__func__);
  if (!mapped.erase(host)) return complain(__func__, "of no mapped memory"), fail(hipErrorInvalidValue);
  std::free(host);
  return --mock.live, hipSuccess;
}

#if HIP_VERSION_MAJOR >= 7
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, const void* from, size_t size, hipStream_t stream) {
#else
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, void* from, size_t size, hipStream_t stream) {
#endif
  return copy(__func__, to, from, to, size, stream);
}

hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, size_t size, hipStream_t stream) {
  return copy(__func__, to, from, from, size, stream);
}

hipError_t hipMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t size, size_t rows,
                            hipMemcpyKind kind, hipStream_t stream) {
  Lock lock(mutex);
  const bool inside = allocated(to, (rows - 1) * to_pitch + size) && allocated((void*)from, (rows - 1) * from_pitch + size);
  if (!inside || kind != hipMemcpyDeviceToDevice || size > to_pitch || size > from_pitch) return fail(hipErrorInvalidValue);
  expect_device(__func__, allocated(to, size)->device);
  return enqueue(stream, [=] {
    for (size_t row = 0; row < rows; ++row) std::memcpy((char*)to + row * to_pitch, (const char*)from + row * from_pitch, size);
    return 0;
  });
}

hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, size_t size, hipStream_t stream) {
  Lock lock(mutex);
  if (!allocated(to, size)) return fail(hipErrorInvalidValue);
  expect_device(__func__, allocated(to, size)->device);
  return enqueue(stream, [=] { return std::memset(to, value, size), 0; });
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  constexpr unsigned char kMachineAt = 18, kAmdGpu = 224;  // Of an ELF header.
  Lock lock(mutex);
  if (std::memcmp(image, "\177ELF", 4) || static_cast<const unsigned char*>(image)[kMachineAt] != kAmdGpu)
    return fail(hipErrorInvalidImage);
  *module = new ihipModule_t{current, {}};
  return ++mock.live, hipSuccess;
}

hipError_t hipModuleUnload(hipModule_t module) {
  Lock lock(mutex);
  expect_no_kernel(__func__);
  delete module;
  return --mock.live, hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  if (!mock.argument_bytes(name)) return fail(hipErrorNotFound);
  *function = &module->functions.emplace_back(ihipModuleSymbol_t{name, module->device});
  return hipSuccess;
}

hipError_t hipFuncGetAttribute(int* value, hipFunction_attribute attribute, hipFunction_t) {
  if (attribute != HIP_FUNC_ATTRIBUTE_NUM_REGS) return fail(hipErrorInvalidValue);
  return *value = kRegisters, hipSuccess;
}

hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, hipFunction_t, int threads, size_t lds) {
  return *blocks = blocks_per_cu(threads, lds), hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                                 unsigned threads, unsigned block_y, unsigned block_z, unsigned lds,
                                 hipStream_t stream, void** parameters, void** extra) {
  if (extra) return fail(hipErrorInvalidValue);  // One of the two ways to pass arguments, never both.
  return launch(function, blocks, threads, grid_y * grid_z * block_y * block_z == 1, lds, stream, parameters, false);
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                                            unsigned threads, unsigned block_y, unsigned block_z, unsigned lds,
                                            hipStream_t stream, void** parameters) {
  return launch(function, blocks, threads, grid_y * grid_z * block_y * block_z == 1, lds, stream, parameters, true);
}

}  // extern "C"
