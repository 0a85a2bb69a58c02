// What every kernel starts with. It includes no header, which would take longer than the kernel.
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
typedef INDEX idx;
typedef unsigned INDEX uidx;

#define INLINE __device__ __forceinline__

extern __shared__ uint4 shared_memory[];

template <class To, class From> INLINE To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

#ifdef __CUDA_ARCH__
INLINE f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
INLINE f16 to_f16(f32 x) {
  f16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
}
#else
f32 widen(f16 x);
f16 to_f16(f32 x);
#endif

INLINE f32 widen(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }
INLINE f32 round_to_bf16(f32 x) {
  u32 bits = bit_cast<u32>(x);
#if __CUDA_ARCH__ >= 800
  // Converting two is several times quicker than converting one, and beside a zero it is a float.
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0f));
#else
  bits = (x != x ? 0x7FFF0000 : bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
#endif
  return bit_cast<f32>(bits);
}
INLINE bf16 to_bf16(f32 x) { return {u16(bit_cast<u32>(round_to_bf16(x)) >> 16)}; }

// Within two last bits, for a quotient that is about to lose thirteen or more.
INLINE f32 rough_quotient(f32 a, f32 b) {
#ifdef __CUDA_ARCH__
  asm("div.full.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
#else
  return a / b;
#endif
}

// These two pass on a NaN from either side.
template <class T> INLINE T greater(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T lesser(T a, T b) { return a < b || a != a ? a : b; }

template <class T> INLINE T shift_left(T x, T count) {
  return u64(count) < 8 * sizeof(T) ? T(u64(x) << int(count)) : T(0);
}
template <class T> INLINE T shift_right(T x, T count) {
  return u64(count) < 8 * sizeof(T) ? T(x >> int(count)) : T(x < T(0) ? -1 : 0);
}
// The most negative value over -1 overflows.
template <class T> INLINE bool negates(T divisor) { return T(-1) < T(0) && divisor == T(-1); }
template <class T> INLINE T quotient(T a, T b) { return negates(b) ? T(0 - u64(a)) : T(a / b); }
template <class T> INLINE T rest(T a, T b) { return negates(b) ? T(0) : T(a % b); }

INLINE idx divide(idx a, idx b) { return uidx(a) / uidx(b); }
INLINE idx floor_divide(idx a, idx b) { return a < 0 ? ~divide(~a, b) : divide(a, b); }

// In a graph that someone else captured, nothing would look at a flag.
INLINE void fail(i32* flag, i32 fault) {
  if (flag) *flag = fault; else __trap();
}

template <int BYTES> struct Words { typedef uint4 type; };
template <> struct Words<8> { typedef uint2 type; };
template <> struct Words<4> { typedef u32 type; };
template <> struct Words<2> { typedef u16 type; };

template <int N, class T> INLINE void load(T* to, const T* from) {
#if ALIGNED
  typedef typename Words<N * sizeof(T)>::type Word;
  Word words[N * sizeof(T) / sizeof(Word)];
#pragma unroll
  for (int k = 0; k < int(sizeof(words) / sizeof(Word)); ++k) words[k] = ((const Word*)from)[k];
  memcpy(to, words, sizeof(words));
#else
#pragma unroll
  for (int k = 0; k < N; ++k) to[k] = from[k];
#endif
}

template <int N, class T> INLINE void store(T* to, const T* from) {
#if ALIGNED
  typedef typename Words<N * sizeof(T)>::type Word;
  Word words[N * sizeof(T) / sizeof(Word)];
  memcpy(words, from, sizeof(words));
#pragma unroll
  for (int k = 0; k < int(sizeof(words) / sizeof(Word)); ++k) ((Word*)to)[k] = words[k];
#else
#pragma unroll
  for (int k = 0; k < N; ++k) to[k] = from[k];
#endif
}

// Folds a value into memory that other threads fold into too.
template <class T, class Fold> INLINE void fold_atomically(T* place, T value, Fold fold) {
  u64 start = u64(place) & ~u64(3), seen = 0, assumed;
  int shift = 8 * int(u64(place) - start);
  u64 mask = (~u64(0) >> (64 - 8 * sizeof(T))) << shift;
  do {
    assumed = seen;
    T folded = fold(bit_cast<T>(assumed >> shift), value);
    u64 bits = 0;
    memcpy(&bits, &folded, sizeof(T));
    bits = (assumed & ~mask) | bits << shift;
    if constexpr (sizeof(T) == 8) seen = atomicCAS((u64*)start, assumed, bits);
    else seen = atomicCAS((u32*)start, u32(assumed), u32(bits));
  } while (seen != assumed);
}

// Over the lanes of a warp whose numbers differ in the bits from LOW up to HIGH.
template <int LOW, int HIGH, class State, class Fold> INLINE State in_warp(State own, Fold fold) {
#pragma unroll
  for (int bit = LOW; bit < HIGH; bit *= 2) {
    u32 words[(sizeof(State) + 3) / 4] = {};
    memcpy(words, &own, sizeof(State));
#pragma unroll
    for (u32& word : words) word = __shfl_xor_sync(0xFFFFFFFF, word, bit);
    own = fold(own, bit_cast<State>(words));
  }
  return own;
}

// Gives each of COUNT threads, which lie STRIDE apart, the fold of all their states. Warps meet in
// the two halves of `room` by turns, so that the next write need not wait for these reads.
template <int COUNT, int STRIDE, class State, class Fold>
INLINE State combine(State own, char* room, int half_bytes, int& turn, Fold fold) {
  constexpr int SPAN = COUNT * STRIDE, WIDTH = STRIDE < 32 ? STRIDE : 32;
  own = in_warp<STRIDE, (SPAN < 32 ? SPAN : 32)>(own, fold);
  if constexpr (SPAN > 32) {
    constexpr int PARTS = SPAN / (STRIDE < 32 ? 32 : STRIDE), COPIES = 32 / WIDTH;
    constexpr int READERS = PARTS < COPIES ? PARTS : COPIES;
    State* parts = (State*)(room + turn * half_bytes) + threadIdx.x / SPAN * PARTS * STRIDE;
    int within = threadIdx.x % SPAN, column = within % STRIDE, copy = within % 32 / WIDTH;
    turn ^= 1;
    if (copy == 0) parts[within / (SPAN / PARTS) * STRIDE + column] = own;
    __syncthreads();
    own = parts[copy % READERS * STRIDE + column];
#pragma unroll
    for (int part = READERS; part < PARTS; part += READERS)
      own = fold(own, parts[(part + copy % READERS) * STRIDE + column]);
    own = in_warp<WIDTH, WIDTH * READERS>(own, fold);
  }
  return own;
}
