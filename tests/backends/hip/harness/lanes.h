// What the three parts of the stand-in HIP library share. Each lane of a kernel is a fiber on the calling thread.
#pragma once
#include <csetjmp>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

// The operands of an intrinsic, each in a slot of its own, and then its result.
struct Call {
  alignas(64) unsigned char slots[8][128];
  template <class T> T get(int slot, int index = 0) const {
    T value;
    memcpy(&value, slots[slot] + index * sizeof(T), sizeof(T));
    return value;
  }
  template <class T> void give(T value, int index = 0) { memcpy(slots[7] + index * sizeof(T), &value, sizeof(T)); }
};

struct Lane;
// For each lane of a wave: itself if it takes part in an instruction, else null.
using Wave = std::vector<Lane*>;

struct WaveInstruction {
  void (*run)(const Wave&);
  // The lane that a lane reads. Without this function, the instruction wants the whole wave.
  int (*source)(const Call&, int lane);
};

struct DirectLoad {
  void* dest;
  unsigned char data[16];
  int size;
};

struct Lane {
  enum { READY, IN_WAVE_INSTRUCTION, AT_BARRIER, DONE } state;
  jmp_buf context;
  unsigned thread, block[3];
  Call* call;
  const WaveInstruction* instruction;
  const char* name;
  uintptr_t site;
  int turns;  // How often it has gone backwards in the code since its wave was last together.
  std::vector<DirectLoad> loads;
  std::vector<std::string> strings;
  std::vector<uint64_t> numbers;
};

struct Kernel {
  void (*run)(const void* arguments);
  int threads, lanes, lds_bytes, argument_bytes;
};

extern Lane* current;
void suspend();
[[noreturn]] void fault(int status, const std::string& message);
int run_grid(const Kernel& kernel, const unsigned grid[3], const void* arguments);
extern std::string last_fault;
enum { ILLEGAL_ADDRESS = 700, TIMED_OUT = 702, LAUNCH_FAILURE = 719 };
