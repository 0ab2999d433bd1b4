// The hardware instructions that the kernels use, one thin wrapper each.
// tests/host/cuda_on_host.h defines the same names, so that every other file also runs on a CPU.
// ARCH is the card's compute capability (90 for sm_90); callers check it before using a wrapper.
#ifndef CUPYCONV_PTX
#define CUPYCONV_PTX

#define DEVICE __device__ __forceinline__

DEVICE char* dynamic_shared() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// The inverse. An address is an `int`, so that offsets fold into the instruction.
template <class T>
DEVICE T& shared_at(int address) {
  return *static_cast<T*>(__cvta_shared_to_generic(unsigned(address)));
}

// 8 or 16 bytes of shared memory in one instruction. The compiler would split a plain copy.
template <int BYTES>
DEVICE void load_words(int address, unsigned* to) {
  if constexpr (BYTES == 8)
    asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

template <int BYTES>
DEVICE void store_words(int address, const unsigned* from) {
  if constexpr (BYTES == 8)
    asm volatile("st.shared.v2.u32 [%0], {%1,%2};" ::"r"(address), "r"(from[0]), "r"(from[1])
                 : "memory");
  else
    asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(from[0]), "r"(from[1]),
                 "r"(from[2]), "r"(from[3])
                 : "memory");
}

// Hides how a value came about, so that the compiler keeps it and does not derive it again and
// again.
DEVICE long long opaque(long long value) {
  asm("" : "+l"(value));
  return value;
}

DEVICE int opaque(int value) {
  asm("" : "+r"(value));
  return value;
}

// Loads BYTES read-only bytes into whole words if `present`, and otherwise `fill`. Unlike an
// `if`, it leaves the compiler one straight run of loads. A miss brings the whole line into L2.
#define LOAD_IF(instruction, flag, ...)                                                           \
  asm volatile("{.reg .pred p; setp.ne.s32 p, " flag ", 0; @p ld.global.nc.L2::128B." instruction \
               ";}"                                                                               \
               : __VA_ARGS__                                                                      \
               : "r"(int(present)), "l"(address))
template <int BYTES>
DEVICE void load_if(bool present, long long address, unsigned* to, unsigned long long fill = 0) {
  for (int i = 0; 4 * i < BYTES; ++i) to[i] = fill >> i % 2 * 32;
  if constexpr (BYTES == 1) LOAD_IF("u8 %0, [%2]", "%1", "+r"(to[0]));
  else if constexpr (BYTES == 2) LOAD_IF("u16 %0, [%2]", "%1", "+r"(to[0]));
  else if constexpr (BYTES == 4) LOAD_IF("u32 %0, [%2]", "%1", "+r"(to[0]));
  else if constexpr (BYTES == 8) LOAD_IF("v2.u32 {%0,%1}, [%3]", "%2", "+r"(to[0]), "+r"(to[1]));
  else
    LOAD_IF("v4.u32 {%0,%1,%2,%3}, [%5]", "%4", "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3]));
}
#undef LOAD_IF

// 8 or 16 read-only bytes that are always present.
template <int BYTES>
DEVICE void load_global(const void* from, unsigned* to) {
  if constexpr (BYTES == 8)
    asm volatile("ld.global.nc.v2.u32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
  else
    asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from));
}

// Stores BYTES bytes from whole words, if `present`. They leave L1 to what will be read again.
// By itself that hint also hurries them out of L2, which the policy prevents.
#if ARCH >= 80
#define STORE(operands)                                                   \
  ".reg .b64 usual; createpolicy.fractional.L2::evict_normal.b64 usual; " \
  "@p st.global.L1::no_allocate.L2::cache_hint." operands ", usual;"
#else
#define STORE(operands) "@p st.global." operands ";"
#endif
#define STORE_IF(instruction, ...)                                                                 \
  asm volatile("{.reg .pred p; setp.ne.s32 p, %0, 0; " STORE(instruction) "}" ::"r"(int(present)), \
               "l"(address), __VA_ARGS__)
template <int BYTES>
DEVICE void store_if(bool present, long long address, const unsigned* from) {
  if constexpr (BYTES == 1) STORE_IF("u8 [%1], %2", "r"(from[0]));
  else if constexpr (BYTES == 2) STORE_IF("u16 [%1], %2", "r"(from[0]));
  else if constexpr (BYTES == 4) STORE_IF("u32 [%1], %2", "r"(from[0]));
  else if constexpr (BYTES == 8) STORE_IF("v2.u32 [%1], {%2,%3}", "r"(from[0]), "r"(from[1]));
  else
    STORE_IF("v4.u32 [%1], {%2,%3,%4,%5}", "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]));
}
#undef STORE_IF
#undef STORE

DEVICE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// sm_80. Rounds two floats to bfloat16, `low` into the low half of the word.
DEVICE unsigned pack_bfloats(float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// sm_80. The same for float16.
DEVICE unsigned pack_halves(float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

template <bool HIGH>
DEVICE float half_of_word(unsigned word) {
  float value;
  if constexpr (HIGH)
    asm("{.reg .b16 h; mov.b32 {_, h}, %1; cvt.f32.f16 %0, h;}" : "=f"(value) : "r"(word));
  else asm("{.reg .b16 h; mov.b32 {h, _}, %1; cvt.f32.f16 %0, h;}" : "=f"(value) : "r"(word));
  return value;
}

// sm_80. The nearest TF32 value. Ties go to even where that is the single instruction.
DEVICE unsigned round_to_tf32(float value) {
  unsigned word;
#if ARCH >= 90
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
#endif
  return word;
}

// sm_90. On the two unsigned halves of each word.
#define ON_PAIRS(name, instruction)                           \
  DEVICE unsigned name(unsigned a, unsigned b) {              \
    asm(instruction ".u16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); \
    return a;                                                 \
  }
ON_PAIRS(larger_of_pairs, "max")
ON_PAIRS(smaller_of_pairs, "min")
ON_PAIRS(sum_of_pairs, "add")
#undef ON_PAIRS

// sm_80
DEVICE unsigned largest_in_warp(unsigned value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// sm_80. The larger number, or NaN if either is one.
DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// a - b, keeping a subnormal result, which CuPy's -ftz=true would flush.
DEVICE float subtract_unflushed(float a, float b) {
  float difference;
  asm("sub.rn.f32 %0, %1, %2;" : "=f"(difference) : "f"(a), "f"(b));
  return difference;
}

// sm_80. Starts to copy 4, 8 or 16 bytes to shared memory, or zeros if they are not `present`.
// wait_for_copies() ends the thread's copies. A miss brings the whole line into L2.
#define COPY_ASYNC(cache)                                               \
  asm volatile("{.reg .pred p; setp.eq.s32 p, %3, 0; cp.async." cache   \
               ".shared.global.L2::128B [%0], [%1], %2, p;}" ::"r"(to), \
               "l"(from), "n"(BYTES), "r"(int(present))                 \
               : "memory")
template <int BYTES = 16>
DEVICE void copy_async(unsigned to, const void* from, bool present = true) {
  if constexpr (BYTES == 16) COPY_ASYNC("cg");
  else COPY_ASYNC("ca");
}
#undef COPY_ASYNC

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads COUNT 8x8 matrices of 16-bit cells; lanes 8m to 8m+7 give the row addresses of matrix m.
template <int COUNT, bool TRANSPOSE>
DEVICE void load_matrices(unsigned* to, unsigned address) {
  static_assert(COUNT == 2 || COUNT == 4);
  if constexpr (COUNT == 4 && TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
  else if constexpr (COUNT == 4)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
  else if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(address));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(address));
}

// d += a * b on a 16x8 tile, in the fragment layouts of the PTX manual.
#define MMA_16X8(name, instruction, Sum, sum, Operand, operand)                      \
  DEVICE void name(Sum* d, const Operand* a, const Operand* b) {                     \
    asm(instruction " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"         \
        : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                 \
        : operand(a[0]), operand(a[1]), operand(a[2]), operand(a[3]), operand(b[0]), \
          operand(b[1]));                                                            \
  }
// sm_80
MMA_16X8(mma_f16, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", float, "+f", unsigned, "r")
MMA_16X8(mma_bf16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", float, "+f", unsigned,
         "r")
MMA_16X8(mma_tf32, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", float, "+f", unsigned, "r")
// sm_90
MMA_16X8(mma_f64, "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64", double, "+d", double, "d")
#undef MMA_16X8

// sm_75
DEVICE void mma_f16_k8(float* d, unsigned a0, unsigned a1, unsigned b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// sm_80
DEVICE void mma_f64_m8k4(double* d, double a, double b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
      : "+d"(d[0]), "+d"(d[1])
      : "d"(a), "d"(b));
}

#endif
