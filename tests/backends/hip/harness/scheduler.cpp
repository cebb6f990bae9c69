// Runs a grid. A wave goes as far as it can before the next starts, which exposes missing barriers. Lanes take turns at
// each atomic, and a block that keeps spinning makes way for another.
#include <sys/mman.h>
#include <ucontext.h>

#include <csignal>
#include <ctime>
#include <deque>
#include <tuple>

#include "lanes.h"

namespace {
constexpr int LDS_BYTES = 160 << 10, RED_ZONE = 4096, STACK_BYTES = 4 << 20, MOST_RESIDENT = 32, PATIENCE = 64;
constexpr int MOST_SECONDS = 120;

struct Block {
  std::vector<Lane*> lanes;
  std::vector<unsigned char> lds;
};

jmp_buf scheduler;
sigjmp_buf launcher;
const Kernel* kernel;
const void* arguments;
std::vector<Lane*> idle;
}  // namespace

Lane* current;
std::string last_fault;
extern "C" {
alignas(1024) unsigned char standin_lds[LDS_BYTES + RED_ZONE];
}

void suspend() {
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void fault(int status, const std::string& message) {
  last_fault = message;
  siglongjmp(launcher, status);
}

static void serve() {
  for (;;) {
    suspend();
    kernel->run(arguments);
    current->state = Lane::DONE;
  }
}

static Lane* take_lane() {
  if (!idle.empty()) {
    Lane* lane = idle.back();
    idle.pop_back();
    return lane;
  }
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_size = STACK_BYTES;
  start.uc_stack.ss_sp = mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  makecontext(&start, serve, 0);
  current = new Lane;
  if (!_setjmp(scheduler)) setcontext(&start);
  return current;
}

static void resume(Lane* lane) {
  current = lane;
  if (!_setjmp(scheduler)) _longjmp(lane->context, 1);
}

// Runs one of the instructions at which lanes wait. Lanes that have parted meet again as they would in lockstep: an
// instruction goes first if the lanes that it reads are there, and then if it is further behind.
static bool run_instruction(const Wave& all) {
  Wave best;
  std::tuple<bool, int, uintptr_t> least;
  std::vector<bool> seen(all.size());
  int alive = 0, present = 0;
  for (Lane* lane : all) alive += lane && lane->state != Lane::DONE;
  for (size_t first = 0; first < all.size(); ++first) {
    Lane* leader = all[first];
    if (seen[first] || !leader || leader->state != Lane::IN_WAVE_INSTRUCTION) continue;
    Wave group(all.size());
    int count = 0;
    for (size_t i = first; i < all.size(); ++i)
      if (all[i] && all[i]->state == Lane::IN_WAVE_INSTRUCTION && all[i]->site == leader->site)
        group[i] = all[i], seen[i] = true, ++count;
    auto source = leader->instruction->source;
    bool lacks = !source && count < alive;
    for (size_t i = 0; source && i < all.size(); ++i)
      if (int from = group[i] ? source(*group[i]->call, i) : -1; from >= 0) lacks |= !group[from % all.size()];
    std::tuple<bool, int, uintptr_t> rank{lacks, lacks ? 0 : leader->turns, leader->site};
    if (best.empty() || rank < least) best = group, least = rank, present = count, current = leader;
  }
  if (best.empty()) return false;
  current->instruction->run(best);
  for (Lane* lane : best)
    if (lane) lane->state = Lane::READY, lane->turns *= present < alive;
  return true;
}

// Whether a lane could go on but has let the others have a turn.
static bool run_wave(const Wave& wave) {
  do {
    bool yielded = false;
    for (Lane* lane : wave)
      if (lane && lane->state == Lane::READY) resume(lane), yielded |= lane->state == Lane::READY;
    if (yielded) return true;
  } while (run_instruction(wave));
  return false;
}

// Whether the block has ended.
static bool run_block(Block& block) {
  std::vector<Wave> waves((kernel->threads + kernel->lanes - 1) / kernel->lanes, Wave(kernel->lanes));
  for (Lane* lane : block.lanes) waves[lane->thread / kernel->lanes][lane->thread % kernel->lanes] = lane;
  for (int spins = 0; spins < PATIENCE;) {
    bool yielded = false, waiting = false;
    for (const Wave& wave : waves) yielded |= run_wave(wave);
    if (yielded) {
      ++spins;
      continue;
    }
    for (Lane* lane : block.lanes)
      if (lane->state == Lane::AT_BARRIER) lane->state = Lane::READY, lane->turns = 0, waiting = true;
    if (!waiting) return true;
  }
  return false;
}

static Block start_block(uint64_t number, const unsigned grid[3]) {
  Block block{{}, std::vector<unsigned char>(kernel->lds_bytes + RED_ZONE, 0xFF)};
  for (int thread = 0; thread < kernel->threads; ++thread) {
    Lane* lane = take_lane();
    lane->state = Lane::READY, lane->thread = thread, lane->site = lane->turns = 0;
    lane->block[0] = number % grid[0], lane->block[1] = number / grid[0] % grid[1];
    lane->block[2] = number / grid[0] / grid[1];
    lane->loads.clear();
    block.lanes.push_back(lane);
  }
  return block;
}

static void run_blocks(const unsigned grid[3]) {
  const uint64_t count = uint64_t(grid[0]) * grid[1] * grid[2];
  const time_t deadline = time(0) + MOST_SECONDS;
  std::deque<Block> resident;
  for (uint64_t next = 0; next < count || !resident.empty();) {
    if (next < count && resident.size() < MOST_RESIDENT) resident.push_front(start_block(next++, grid));
    for (size_t turns = resident.size(); turns--;) {
      Block block = std::move(resident.front());
      resident.pop_front();
      memcpy(standin_lds, block.lds.data(), block.lds.size());
      const bool ended = run_block(block);
      if (memcmp(standin_lds + kernel->lds_bytes, block.lds.data() + kernel->lds_bytes, RED_ZONE))
        fault(ILLEGAL_ADDRESS, "a write beyond the block's LDS");
      memcpy(block.lds.data(), standin_lds, kernel->lds_bytes);
      if (ended) idle.insert(idle.end(), block.lanes.begin(), block.lanes.end());
      else resident.push_back(std::move(block));
    }
    if (time(0) > deadline) fault(TIMED_OUT, "the kernel does not end");
  }
}

int run_grid(const Kernel& launched, const unsigned grid[3], const void* packed) {
  kernel = &launched, arguments = packed;
  struct sigaction catching = {}, before;
  catching.sa_handler = [](int) { fault(ILLEGAL_ADDRESS, "a stray or misaligned address"); };
  sigaction(SIGSEGV, &catching, &before);
  const int status = sigsetjmp(launcher, 1);
  if (!status) run_blocks(grid);
  sigaction(SIGSEGV, &before, 0);
  return status;
}
