// The cards and their contexts. Each card has an H100's figures, but for its size and generation.
#include <cuda.h>
#include <driver_types.h>
#include <stdio.h>
#include <string.h>

#include "mock.h"

struct Counts mock_counts;
__thread int current_card;
static __thread void *current_context;

enum { FIRST_CONTEXT = 0x1000 };

long setting(const char *name, long otherwise) {
  const char *text = getenv(name);
  return text ? atol(text) : otherwise;
}

size_t card_bytes(void) { return (size_t)setting("MOCK_MIB", 16384) << 20; }

void *context_of(int card) { return (void *)(long)(FIRST_CONTEXT + card); }

DEFINE(cuInit) { return setting("MOCK_GPUS", 1) ? OK : CUDA_ERROR_NO_DEVICE; }
ANSWER(cuDeviceGetCount, int, setting("MOCK_GPUS", 1))
ANSWER(cudaGetDeviceCount, int, setting("MOCK_GPUS", 1))
ANSWER(cuDriverGetVersion, int, 12080)
ANSWER(cudaDriverGetVersion, int, 12080)
ANSWER(cudaRuntimeGetVersion, int, 12050)
ANSWER(cuDeviceTotalMem_v2, size_t, card_bytes())

DEFINE(cuDeviceGet, int *card, int index) {
  *card = index;
  return OK;
}

DEFINE(cuDeviceGetName, char *name) {
  strcpy(name, "Mock GPU");
  return OK;
}

DEFINE(cuDeviceGetPCIBusId, char *id, int room, int card) {
  snprintf(id, room, "0000:%02d:00.0", card);
  return OK;
}

static int figure(CUdevice_attribute attribute) {
#define FIGURE(name, value)         \
  case CU_DEVICE_ATTRIBUTE_##name: \
    return value
  switch (attribute) {
    FIGURE(COMPUTE_CAPABILITY_MAJOR, setting("MOCK_CC", 90) / 10);
    FIGURE(COMPUTE_CAPABILITY_MINOR, setting("MOCK_CC", 90) % 10);
    FIGURE(MULTIPROCESSOR_COUNT, 132);
    FIGURE(CLOCK_RATE, 1980000);
    FIGURE(MEMORY_CLOCK_RATE, 2619000);
    FIGURE(GLOBAL_MEMORY_BUS_WIDTH, 5120);
    FIGURE(L2_CACHE_SIZE, 50 << 20);
    FIGURE(TOTAL_CONSTANT_MEMORY, 65536);
    FIGURE(WARP_SIZE, 32);
    FIGURE(MAX_THREADS_PER_BLOCK, 1024);
    FIGURE(MAX_THREADS_PER_MULTIPROCESSOR, 2048);
    FIGURE(MAX_BLOCKS_PER_MULTIPROCESSOR, 32);
    FIGURE(MAX_BLOCK_DIM_X, 1024);
    FIGURE(MAX_BLOCK_DIM_Y, 1024);
    FIGURE(MAX_BLOCK_DIM_Z, 64);
    FIGURE(MAX_GRID_DIM_X, INT32_MAX);
    FIGURE(MAX_GRID_DIM_Y, 65535);
    FIGURE(MAX_GRID_DIM_Z, 65535);
    FIGURE(MAX_REGISTERS_PER_BLOCK, 65536);
    FIGURE(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536);
    FIGURE(MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10);
    FIGURE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10);
    FIGURE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 228 << 10);
    FIGURE(UNIFIED_ADDRESSING, true);
    FIGURE(VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED, true);
    FIGURE(MEMORY_POOLS_SUPPORTED, true);
    default:
      return 0;
  }
}

DEFINE(cuDeviceGetAttribute, int *value, int attribute) {
  *value = figure(attribute);
  return OK;
}

// The runtime numbers its attributes as the driver does.
DEFINE(cudaDeviceGetAttribute, int *value, int attribute) {
  return mock_cuDeviceGetAttribute(value, attribute);
}

DEFINE(cudaGetDeviceProperties_v2, struct cudaDeviceProp *properties) {
#define OF(name) figure(CU_DEVICE_ATTRIBUTE_##name)
  *properties = (struct cudaDeviceProp){
      .name = "Mock GPU",
      .totalGlobalMem = card_bytes(),
      .major = OF(COMPUTE_CAPABILITY_MAJOR),
      .minor = OF(COMPUTE_CAPABILITY_MINOR),
      .multiProcessorCount = OF(MULTIPROCESSOR_COUNT),
      .clockRate = OF(CLOCK_RATE),
      .memoryClockRate = OF(MEMORY_CLOCK_RATE),
      .memoryBusWidth = OF(GLOBAL_MEMORY_BUS_WIDTH),
      .l2CacheSize = OF(L2_CACHE_SIZE),
      .warpSize = OF(WARP_SIZE),
      .maxThreadsPerBlock = OF(MAX_THREADS_PER_BLOCK),
      .maxThreadsPerMultiProcessor = OF(MAX_THREADS_PER_MULTIPROCESSOR),
      .maxThreadsDim = {OF(MAX_BLOCK_DIM_X), OF(MAX_BLOCK_DIM_Y), OF(MAX_BLOCK_DIM_Z)},
      .maxGridSize = {OF(MAX_GRID_DIM_X), OF(MAX_GRID_DIM_Y), OF(MAX_GRID_DIM_Z)},
      .regsPerBlock = OF(MAX_REGISTERS_PER_BLOCK),
      .regsPerMultiprocessor = OF(MAX_REGISTERS_PER_MULTIPROCESSOR),
      .sharedMemPerBlock = OF(MAX_SHARED_MEMORY_PER_BLOCK),
      .sharedMemPerMultiprocessor = OF(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
  };
  return OK;
}

DEFINE(cuDevicePrimaryCtxGetState, int card, unsigned *flags, int *is_active) {
  *flags = *is_active = 0;
  return OK;
}

// A real context takes some of its card's memory.
DEFINE(cuDevicePrimaryCtxRetain, void **context, int card) {
  long before = __sync_fetch_and_or(&mock_counts.opened_cards, 1 << card);
  if (!(before >> card & 1)) charge(card, (size_t)setting("MOCK_CONTEXT_MIB", 0) << 20);
  *context = context_of(card);
  return OK;
}

DEFINE(cuCtxSetCurrent, void *context) {
  current_context = context;
  if (context) current_card = (long)context - FIRST_CONTEXT;
  return OK;
}

DEFINE(cudaSetDevice, int card) {
  current_card = card;
  return mock_cuDevicePrimaryCtxRetain(&current_context, card);
}

ANSWER(cuCtxGetCurrent, void *, current_context)
ANSWER(cuCtxGetDevice, int, current_card)
ANSWER(cudaGetDevice, int, current_card)

DEFINE(cuStreamGetCtx, void *stream, void **context) { return mock_cuCtxGetCurrent(context); }

// XLA asks NVML how the cards are linked. They are on PCIe 5.
enum { NVML_NOT_SUPPORTED = 3 };

DEFINE(nvmlDeviceGetHandleByPciBusId_v2, const char *id, void **handle) {
  *handle = context_of(0);
  return OK;
}

DEFINE(nvmlDeviceGetNvLinkState) { return NVML_NOT_SUPPORTED; }
DEFINE(nvmlDeviceGetNvLinkCapability) { return NVML_NOT_SUPPORTED; }
DEFINE(nvmlDeviceGetGpuFabricInfoV) { return NVML_NOT_SUPPORTED; }

DEFINE(nvmlDeviceGetCurrPcieLinkGeneration, void *handle, int *generation) {
  *generation = 5;
  return OK;
}

DEFINE(nvmlDeviceGetCurrPcieLinkWidth, void *handle, int *lanes) {
  *lanes = 16;
  return OK;
}

DEFINE(nvmlSystemGetDriverVersion, char *version) {
  strcpy(version, "570.86.15");
  return OK;
}

// TensorFlow's wheel has no header for NVML. This is its nvmlFieldValue_t.
struct Field {
  unsigned id, scope;
  long long timestamp, latency;
  int type, status;
  long long value;
};

DEFINE(nvmlDeviceGetFieldValues, void *handle, int count, struct Field *fields) {
  enum { UNSIGNED = 1 };
  for (int at = 0; at < count; at++) fields[at] = (struct Field){fields[at].id, .type = UNSIGNED};
  return OK;
}
