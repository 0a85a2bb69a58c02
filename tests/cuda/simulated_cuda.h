// Enough of CUDA to run a kernel's own source on the host.
//
// Each thread of a block is a coroutine that runs alone until it meets a barrier or a shuffle.
// Threads and blocks take their turns forwards or backwards, and shared memory starts as NaN, so a
// barrier that is missing gives a wrong value. A barrier that only some threads reach is an error.
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

extern "C" {
#define ONE(name) double name(double); float name##f(float);
#define TWO(name) double name(double, double); float name##f(float, float);
ONE(fabs) ONE(floor) ONE(ceil) ONE(trunc) ONE(rint) ONE(sqrt) ONE(exp) ONE(exp2) ONE(expm1)
ONE(log) ONE(log2) ONE(log10) ONE(log1p) ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan)
ONE(sinh) ONE(cosh) ONE(tanh) ONE(erf) ONE(erfc) ONE(asinh) ONE(acosh) ONE(atanh)
TWO(fmod) TWO(copysign) TWO(atan2) TWO(pow) TWO(hypot)
double fma(double, double, double);
float fmaf(float, float, float);
}

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Position { unsigned x; };

enum Outcome { FINE, TRAPPED, DIVERGED, MISALIGNED, PAST_SHARED_MEMORY };

extern Position threadIdx, blockIdx;
extern uint4 simulated_shared_memory[];
#define shared_memory simulated_shared_memory
void __syncthreads();
unsigned __shfl_xor_sync(unsigned mask, unsigned word, int lanes);
void stop(Outcome outcome);
inline void __trap() { stop(TRAPPED); }

// No thread is interrupted, so these are atomic as they stand.
template <class T> T atomicAdd(T* place, T value) {
  T old = *place;
  *place = old + value;
  return old;
}
template <class T> T atomicCAS(T* place, T expected, T value) {
  T old = *place;
  if (old == expected) *place = value;
  return old;
}

// These follow a kernel's prelude.
#define HALF_CONVERSIONS                                          \
  f32 widen(f16 x) { return bit_cast<_Float16>(x); }              \
  f16 to_f16(f32 x) { return bit_cast<f16>(_Float16(x)); }

#ifdef SCHEDULER
Position threadIdx, blockIdx;
uint4 simulated_shared_memory[4096];

enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };
const int MOST_THREADS = 1024, STACK_BYTES = 256 << 10;

static struct Thread {
  jmp_buf resume;
  State state;
  void* waits_at;
  unsigned offered, received;
  int lanes;
} threads[MOST_THREADS];
static int started;
static jmp_buf scheduler;
static Outcome outcome;
static void (*kernel)(void*);
static void* table;

static void pause(State state, void* place) {
  Thread& own = threads[threadIdx.x];
  own.state = state, own.waits_at = place;
  if (!_setjmp(own.resume)) _longjmp(scheduler, 1);
}

void __syncthreads() { pause(AT_BARRIER, __builtin_return_address(0)); }

unsigned __shfl_xor_sync(unsigned, unsigned word, int lanes) {
  threads[threadIdx.x].offered = word, threads[threadIdx.x].lanes = lanes;
  pause(AT_SHUFFLE, __builtin_return_address(0));
  return threads[threadIdx.x].received;
}

void stop(Outcome cause) {
  outcome = cause;
  _longjmp(scheduler, 1);
}

// What -fsanitize=alignment calls.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { stop(MISALIGNED); }

static void thread_main() {
  for (;;) {
    pause(DONE, 0);
    kernel(table);
  }
}

static void start(int number) {
  ucontext_t context;
  getcontext(&context);
  static char* stacks[MOST_THREADS];
  if (!stacks[number]) stacks[number] = (char*)malloc(STACK_BYTES);
  context.uc_stack.ss_sp = stacks[number], context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, thread_main, 0);
  threadIdx.x = number;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void run(int number) {
  threadIdx.x = number;
  if (!_setjmp(scheduler)) _longjmp(threads[number].resume, 1);
}

static bool agree(int first, int count) {
  for (int n = first; n < first + count; ++n)
    if (threads[n].state != threads[first].state || threads[n].waits_at != threads[first].waits_at)
      return false;
  return true;
}

// A warp runs as far ahead of the others as it can.
static void run_warp(int first, bool backwards) {
  for (;;) {
    for (int n = 0; n < 32 && !outcome; ++n) run(first + (backwards ? 31 - n : n));
    if (!outcome && !agree(first, 32)) outcome = DIVERGED;
    if (outcome || threads[first].state != AT_SHUFFLE) return;
    for (int n = first; n < first + 32; ++n) threads[n].received = threads[n ^ threads[n].lanes].offered;
  }
}

extern "C" int launch(void (*entry)(void*), void* given, int blocks, int count, int shared_bytes,
                      bool backwards) {
  for (; started < count; ++started) start(started);
  kernel = entry, table = given, outcome = FINE;
  unsigned char* memory = (unsigned char*)simulated_shared_memory;
  for (int block = 0; block < blocks && !outcome; ++block) {
    blockIdx.x = backwards ? blocks - 1 - block : block;
    memset(memory, 0xFF, shared_bytes + 256);
    do {
      for (int n = 0; n < count && !outcome; n += 32) run_warp(backwards ? count - 32 - n : n, backwards);
      if (!outcome && !agree(0, count)) outcome = DIVERGED;
    } while (!outcome && threads[0].state != DONE);
    for (int n = 0; n < 256; ++n)
      if (memory[shared_bytes + n] != 0xFF) outcome = PAST_SHARED_MEMORY;
  }
  if (outcome) started = 0;  // Their stacks are left in the middle of a kernel.
  return outcome;
}
#endif
