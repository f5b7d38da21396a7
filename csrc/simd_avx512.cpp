#include "convert.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include <algorithm>
#include <cstring>

// Only what follows is built for this instruction set, so the library loads on any CPU.
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f"))), apply_to = function)
#else
#pragma GCC target("avx512f")
#endif

namespace wl {
namespace {

constexpr int64_t kLanes = 16;
constexpr int kTileVectors = 4;
using Floats = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Doubles = double __attribute__((vector_size(kLanes * 8)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

inline __m256i load_halves(const char* from) { return _mm256_loadu_si256((const __m256i*)from); }
inline void store_halves(char* to, __m256i value) { _mm256_storeu_si256((__m256i*)to, value); }

// The masked forms, with every lane on, compile to the same code as the plain ones, whose
// undefined pass-through operand makes GCC 12 warn.
constexpr __mmask16 kAll = 0xFFFF;
inline Bits load_u16(const char* from) {
  return (Bits)_mm512_maskz_cvtepu16_epi32(kAll, load_halves(from));
}
inline Floats load_f16(const char* from) { return _mm512_maskz_cvtph_ps(kAll, load_halves(from)); }
inline void store_u16(char* to, Bits value) {
  store_halves(to, _mm512_maskz_cvtepi32_epi16(kAll, (__m512i)value));
}
inline void store_f16(char* to, Floats value) {
  store_halves(to, _mm512_maskz_cvtps_ph(kAll, value, _MM_FROUND_TO_NEAREST_INT));
}
inline Halves load_i8(const char* from) {
  return (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from));
}
inline void store_u8(char* to, Bits value) {
  _mm_storeu_si128((__m128i*)to, _mm512_maskz_cvtepi32_epi8(kAll, (__m512i)value));
}
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

#include "simd_kernels.h"

}  // namespace
}  // namespace wl

#if defined(__clang__)
#pragma clang attribute pop
#endif

bool wl::convert_avx512(const Run& run) { return convert_any(run); }
bool wl::recode_avx512(const Blocks& blocks) { return recode_any(blocks); }
#endif
