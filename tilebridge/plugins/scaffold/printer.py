"""Thread-level kernels as C. Each thread of a block is a POSIX thread, and the blocks run one after another."""

from __future__ import annotations

from collections.abc import Sequence

from tilebridge.plugins.sdk import Target, UnsupportedError, cfamily, dtypes, ir

# The machine that the kernels see. For a real device, its own language and driver take the place of this.
RUNTIME = """\
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t released, next;
  int threads, running, waiting;
  long phase, block, grid[3];
  unsigned char* shared;
  void (*kernel)(void**);
  void** arguments;
  struct { unsigned value; int waiting; long phase; } lanes[1024];
  pthread_cond_t met[32];
  const char* failure;
} Launch;

static __thread Launch* launch;
static __thread int thread_index, block_index[3];

static void release(void) {
  launch->waiting = 0;
  launch->phase++;
  pthread_cond_broadcast(&launch->released);
}

static void block_barrier(void) {
  pthread_mutex_lock(&launch->lock);
  const long phase = launch->phase;
  if (++launch->waiting == launch->running) release();
  while (launch->phase == phase) pthread_cond_wait(&launch->released, &launch->lock);
  pthread_mutex_unlock(&launch->lock);
}

/* Waits for the lanes of `mask` that this thread's wave has. They count themselves at the first of them. */
static void wave_barrier(unsigned mask) {
  const int start = thread_index / 32 * 32, present = launch->threads - start;
  if (present < 32) mask &= (1u << present) - 1;
  __auto_type first = &launch->lanes[start + __builtin_ctz(mask)];
  pthread_mutex_lock(&launch->lock);
  const long phase = first->phase;
  if (++first->waiting == __builtin_popcount(mask)) {
    first->waiting = 0;
    first->phase++;
    pthread_cond_broadcast(&launch->met[thread_index / 32]);
  }
  while (first->phase == phase && !launch->failure) pthread_cond_wait(&launch->met[thread_index / 32], &launch->lock);
  pthread_mutex_unlock(&launch->lock);
}

/* The machine's one shuffle: the lanes of `mask` each offer a value, and read that of a lane of their choice. */
static unsigned read_lane(unsigned value, int lane, unsigned mask) {
  launch->lanes[thread_index].value = value;
  wave_barrier(mask);
  value = launch->lanes[thread_index / 32 * 32 + lane].value;
  wave_barrier(mask);
  return value;
}

/* Keeps the first message for the launcher. The thread returns next, so none may wait for it in a wave. */
static void fail(const char* message) {
  pthread_mutex_lock(&launch->lock);
  if (!launch->failure) launch->failure = message;
  for (int wave = 0; wave < 32; ++wave) pthread_cond_broadcast(&launch->met[wave]);
  pthread_mutex_unlock(&launch->lock);
}

/* A thread that has ended counts as arrived at every barrier. The last one starts the next block. */
static void end_block(long block) {
  pthread_mutex_lock(&launch->lock);
  if (--launch->running == 0) {
    launch->running = launch->threads;
    launch->block++;
    pthread_cond_broadcast(&launch->next);
  } else if (launch->waiting == launch->running) {
    release();
  }
  while (launch->block == block) pthread_cond_wait(&launch->next, &launch->lock);
  pthread_mutex_unlock(&launch->lock);
}

typedef struct { Launch* launch; int index; pthread_t handle; } Thread;

static void* work(void* own) {
  launch = ((Thread*)own)->launch;
  thread_index = ((Thread*)own)->index;
  pthread_mutex_lock(&launch->lock); /* Waits until all threads exist. */
  pthread_mutex_unlock(&launch->lock);
  const long* grid = launch->grid;
  for (long block = 0; block < grid[0] * grid[1] * grid[2]; ++block) {
    block_index[0] = block % grid[0];
    block_index[1] = block / grid[0] % grid[1];
    block_index[2] = block / grid[0] / grid[1];
    launch->kernel(launch->arguments);
    end_block(block);
  }
  return NULL;
}

/* Gives 0, or the error that kept a thread from starting. */
int run(void (*kernel)(void**), void** arguments, long x, long y, long z, int threads, void* shared,
        const char** failure) {
  Launch all = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER,
                threads, threads, 0, 0, 0, {x, y, z}, shared, kernel, arguments};
  Thread each[threads];
  int started = 0, error = 0;
  for (int wave = 0; wave < 32; ++wave) pthread_cond_init(&all.met[wave], NULL);
  pthread_mutex_lock(&all.lock);
  while (started < threads && !error) {
    each[started] = (Thread){&all, started};
    error = pthread_create(&each[started].handle, NULL, work, &each[started]);
    started += !error;
  }
  if (error) all.grid[0] = 0;
  pthread_mutex_unlock(&all.lock);
  while (started) pthread_join(each[--started].handle, NULL);
  fflush(stdout);
  *failure = all.failure;
  return error;
}

"""


class Dialect(cfamily.Dialect):
    def library(self, name: str, dtype: ir.DType) -> str:
        if name == "rsqrt":
            self.require("#define rsqrt(x) (1 / sqrt(x))\n#define rsqrtf(x) (1 / sqrtf(x))")
        return super().library(name, dtype)


class Printer(cfamily.Printer):
    def heading(self, symbol: str, parameters: Sequence[str]) -> str:
        return f"static void {symbol}_body({', '.join(parameters)})"

    def thread_index(self) -> str:
        return "thread_index"

    def block_index(self, axis: int) -> str:
        return f"block_index[{axis}]"

    def declare_shared_memory(self) -> str:
        return f"u8* const {self.shared_memory} = launch->shared;"

    def barrier(self, stmt: ir.Barrier) -> None:
        if stmt.name is not None or not stmt.waits:
            raise UnsupportedError("this target has no named barriers", stmt.span)
        self.line("block_barrier();")

    def wave_barrier(self, stmt: ir.WaveBarrier) -> None:
        self.run(cfamily.call("wave_barrier", [self.lane_mask(stmt.mask)], None))

    def lane_mask(self, mask: ir.Expr | None) -> cfamily.Term:
        return self.term(ir.const(-1, dtypes.uint32) if mask is None else ir.cast(mask, dtypes.uint32))

    def fail(self, stmt: ir.Assert) -> None:
        message = f"an assertion fails at {stmt.span or self.kernel.name}: {stmt.message}"
        self.line(f"fail({cfamily.string_literal(message)});")
        self.line("return;")

    def atomic(self, stmt: ir.Atomic, results: Sequence[str]) -> None:
        """With no rules in `tilebridge_atomics`, the only atomic that gets here is a compare-and-swap of a uint32."""
        assert stmt.expected is not None
        cell = self.pointer_to(stmt.buffer, stmt.indices[0])
        address, expected, value = self.render(cell, self.term(stmt.expected), self.term(stmt.values[0]))
        swap = f"__sync_val_compare_and_swap({address}, {expected}, {value})"  # Its order is the strongest.
        self.line(f"{results[0]} = {swap};" if results else f"{swap};")


def _entry(symbol: str, kernel: ir.ThreadKernel) -> str:
    """A function that takes a pointer to each argument."""
    kinds = ["void*" if not isinstance(each, ir.Var) else cfamily.TYPE_NAMES[each.dtype] for each in kernel.arguments]
    values = ", ".join(f"*({kind}*)arguments[{position}]" for position, kind in enumerate(kinds))
    return f"void {symbol}(void** arguments) {{ {symbol}_body({values}); }}"


def emit(target: Target, lowered: ir.Lowered) -> str:
    dialect, functions = Dialect(), []
    for position, kernel in enumerate(lowered.kernels):
        symbol = cfamily.symbol(position, kernel)
        functions.append(Printer(dialect, kernel, target.lanes, lowered.guards.overlapping).function(symbol))
        functions.append(_entry(symbol, kernel))
    return RUNTIME + dialect.source(functions)
