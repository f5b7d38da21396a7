#include "convert.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include <algorithm>
#include <cstring>

// Only what follows is built for this instruction set, so the library loads on any CPU.
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace wl {
namespace {

constexpr int64_t kLanes = 8;
constexpr int kTileVectors = 2;
using Floats = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Doubles = double __attribute__((vector_size(kLanes * 8)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

inline __m128i load_halves(const char* from) { return _mm_loadu_si128((const __m128i*)from); }
inline void store_halves(char* to, __m128i value) { _mm_storeu_si128((__m128i*)to, value); }

inline Bits load_u16(const char* from) { return (Bits)_mm256_cvtepu16_epi32(load_halves(from)); }
inline Floats load_f16(const char* from) { return _mm256_cvtph_ps(load_halves(from)); }
inline void store_u16(char* to, Bits value) {
  __m256i bits = (__m256i)value;
  store_halves(to,
               _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
}
inline void store_f16(char* to, Floats value) {
  store_halves(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
inline Halves load_i8(const char* from) { return (Halves)_mm_cvtepi8_epi16(_mm_loadu_si64(from)); }
inline void store_u8(char* to, Bits value) {
  __m256i bits = (__m256i)value;
  __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
  _mm_storeu_si64(to, _mm_packus_epi16(halves, halves));
}
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

#include "simd_kernels.h"

}  // namespace
}  // namespace wl

#if defined(__clang__)
#pragma clang attribute pop
#endif

bool wl::convert_avx2(const Run& run) { return convert_any(run); }
bool wl::recode_avx2(const Blocks& blocks) { return recode_any(blocks); }
#endif
