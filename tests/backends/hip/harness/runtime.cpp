// The functions of libamdhip64.so that the backend calls. Device memory is host memory between two red zones.
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <mutex>

#include "lanes.h"

namespace {
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONFIGURATION = 9, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { INVALID_IMAGE = 200, INVALID_HANDLE = 400, NOT_FOUND = 500, CAPTURE_UNSUPPORTED = 900 };
constexpr size_t RED_ZONE = 256, MEMORY_BYTES = size_t(8) << 30;

struct Loaded {
  void* handle;
  int device;
};

std::vector<std::string> architectures;
// Gives the path of a host library for a code object, or null if the device cannot run it.
const char* (*translate)(const void* image, const char* architecture);
std::map<char*, size_t> allocations;
std::recursive_mutex lock;
thread_local int device;

// The launches of each stream that is being captured. Meanwhile, as in HIP's global mode, nothing may allocate or wait.
using Graph = std::vector<std::function<int()>>;
std::map<void*, Graph> capturing;

bool is_allocated(const void* start, size_t size) {
  std::lock_guard<std::recursive_mutex> guard(lock);
  auto after = allocations.upper_bound((char*)start);
  return after != allocations.begin() && (--after, (char*)start + size <= after->first + after->second);
}

bool is_damaged(char* start, size_t size) {
  bool damaged = false;
  for (char* zone : {start - RED_ZONE, start + size}) {
    damaged |= std::count(zone, zone + RED_ZONE, char(0xFF)) != RED_ZONE;
    memset(zone, 0xFF, RED_ZONE);
  }
  return damaged;
}

int run_checked(const Kernel& kernel, const unsigned* grid, void* arguments) {
  std::lock_guard<std::recursive_mutex> guard(lock);
  int status = run_grid(kernel, grid, arguments);
  for (auto [start, size] : allocations)
    if (is_damaged(start, size)) status = ILLEGAL_ADDRESS, last_fault = "a write just outside an allocation";
  return status;
}
}  // namespace

extern "C" {
void* standin_last_stream;
int standin_modules;

void standin_install(const char* const* names, int count, decltype(translate) translator) {
  architectures.assign(names, names + count), translate = translator;
}

const char* standin_last_fault() { return last_fault.c_str(); }
size_t standin_allocations() { return allocations.size(); }

int hipGetDeviceCount(int* count) { return (*count = architectures.size()) ? 0 : NO_DEVICE; }
int hipGetDevice(int* ordinal) { return *ordinal = device, 0; }
int hipSetDevice(int ordinal) { return size_t(ordinal) < architectures.size() ? device = ordinal, 0 : INVALID_DEVICE; }
int hipRuntimeGetVersion(int* version) { return *version = 70200000, 0; }
int hipDeviceSynchronize() { return capturing.empty() ? 0 : CAPTURE_UNSUPPORTED; }

void standin_begin_capture(void* stream) { capturing[stream]; }
Graph* standin_end_capture(void* stream) { return new Graph(capturing.extract(stream).mapped()); }

int standin_replay(Graph* graph) {
  for (auto& launch : *graph)
    if (int status = launch()) return status;
  return 0;
}

int hipGetDevicePropertiesR0600(char* properties, int ordinal) {
  if (size_t(ordinal) >= architectures.size()) return INVALID_DEVICE;
  const int units = 4;
  sprintf(properties, "Stand-in %d", ordinal);
  memcpy(properties + 388, &units, 4);                                                 // multiProcessorCount
  sprintf(properties + 1160, "%s:sramecc+:xnack-", architectures[ordinal].c_str());  // gcnArchName
  return 0;
}

int hipMalloc(void** pointer, size_t size) {
  if (!capturing.empty()) return CAPTURE_UNSUPPORTED;
  if (size > MEMORY_BYTES) return OUT_OF_MEMORY;
  std::lock_guard<std::recursive_mutex> guard(lock);
  char* start = (char*)aligned_alloc(RED_ZONE, (size / RED_ZONE + 3) * RED_ZONE) + RED_ZONE;
  memset(start, 0xFF, std::min(size, size_t(1) << 20));
  is_damaged(start, size);
  allocations[start] = size;
  return *pointer = start, 0;
}

int hipFree(char* start) {
  std::lock_guard<std::recursive_mutex> guard(lock);
  return allocations.erase(start) ? free(start - RED_ZONE), 0 : INVALID_VALUE;
}

int hipMemcpyHtoD(void* to, const void* from, size_t size) { return is_allocated(to, size) ? memcpy(to, from, size), 0 : INVALID_VALUE; }
int hipMemcpyDtoH(void* to, const void* from, size_t size) { return is_allocated(from, size) ? memcpy(to, from, size), 0 : INVALID_VALUE; }

// The backend fills memory only to evict the cache, and never reads it.
int hipMemsetD32Async(void* to, int, size_t count, void*) { return is_allocated(to, 4 * count) ? 0 : INVALID_VALUE; }

using Moment = std::chrono::steady_clock::time_point;
int hipEventCreateWithFlags(Moment** event, unsigned) { return *event = new Moment, 0; }
int hipEventDestroy(Moment* event) { return delete event, 0; }
int hipEventRecord(Moment* event, void*) { return *event = std::chrono::steady_clock::now(), 0; }
int hipEventSynchronize(Moment*) { return 0; }

int hipEventElapsedTime(float* milliseconds, Moment* start, Moment* end) {
  return *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count(), 0;
}

int hipModuleLoadData(Loaded** module, const void* image) {
  const char* path = translate(image, architectures[device].c_str());
  void* handle = path ? dlopen(path, RTLD_NOW) : 0;
  if (path && !handle) fprintf(stderr, "%s\n", dlerror());
  standin_modules += !!handle;
  return handle ? *module = new Loaded{handle, device}, 0 : INVALID_IMAGE;
}

int hipModuleUnload(Loaded* module) { return --standin_modules, delete module, 0; }
int hipStreamIsCapturing(void* stream, int* status) { return *status = capturing.count(stream), 0; }

int hipModuleGetFunction(Loaded** function, Loaded* module, const char* name) {
  void* kernel = dlsym(module->handle, (std::string("described_") + name).c_str());
  return kernel ? *function = new Loaded{kernel, module->device}, 0 : NOT_FOUND;
}

int hipModuleLaunchKernel(Loaded* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned block_y,
                          unsigned block_z, unsigned lds_bytes, void* stream, void** parameters, void** extra) {
  const Kernel& kernel = *(Kernel*)function->handle;
  const unsigned grid[] = {x, y, z};
  if (function->device != device) return INVALID_HANDLE;
  if (int(threads) != kernel.threads || block_y != 1 || block_z != 1 || lds_bytes || !x || !y || !z) return INVALID_CONFIGURATION;
  if (parameters || extra[0] != (void*)1 || extra[2] != (void*)2 || extra[4] != (void*)3) return INVALID_VALUE;
  if (*(size_t*)extra[3] != size_t(kernel.argument_bytes)) return INVALID_VALUE;
  std::lock_guard<std::recursive_mutex> guard(lock);
  standin_last_stream = stream;
  if (!capturing.count(stream)) return run_checked(kernel, grid, extra[1]);
  std::vector<char> arguments((char*)extra[1], (char*)extra[1] + kernel.argument_bytes);
  capturing[stream].push_back([=, &kernel]() mutable { return run_checked(kernel, grid, arguments.data()); });
  return 0;
}
}
