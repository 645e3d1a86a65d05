// What the mock needs of HIP's interface, for a ROCm that has no headers. The values and offsets are those of ROCm 6.
#include <cstddef>

enum hipError_t {
  hipSuccess = 0,
  hipErrorInvalidValue = 1,
  hipErrorOutOfMemory = 2,
  hipErrorNoDevice = 100,
  hipErrorInvalidDevice = 101,
  hipErrorInvalidImage = 200,
  hipErrorInvalidHandle = 400,
  hipErrorNotFound = 500,
  hipErrorNotReady = 600,
  hipErrorIllegalAddress = 700,
  hipErrorPeerAccessAlreadyEnabled = 704,
  hipErrorCooperativeLaunchTooLarge = 720,
};
enum hipFunction_attribute { HIP_FUNC_ATTRIBUTE_NUM_REGS = 4 };
constexpr unsigned hipStreamNonBlocking = 1, hipHostMallocMapped = 2, hipHostMallocCoherent = 1u << 30;
constexpr unsigned hipHostRegisterPortable = 1, hipHostRegisterMapped = 2;
constexpr unsigned hipEventDisableTiming = 2;
constexpr unsigned hipDeviceMallocDefault = 0, hipDeviceMallocUncached = 3;

using hipDeviceptr_t = void*;
using hipStream_t = struct ihipStream_t*;
using hipEvent_t = struct ihipEvent_t*;
using hipModule_t = struct ihipModule_t*;
using hipFunction_t = struct ihipModuleSymbol_t*;

// Each gap ends at the offset of the next field.
struct hipDeviceProp_tR0600 {
  char name[256], gap0[288 - 256];
  size_t totalGlobalMem, sharedMemPerBlock;
  char gap1[320 - 304];
  int maxThreadsPerBlock;
  char gap2[348 - 324];
  int clockRate;
  char gap3[388 - 352];
  int multiProcessorCount;
  char gap4[616 - 392];
  int l2CacheSize;
  char gap5[688 - 620];
  int cooperativeLaunch;
  char gap6[1160 - 692], gcnArchName[256], gap7[1472 - 1416];
};
enum hipMemcpyKind { hipMemcpyDeviceToDevice = 3 };
