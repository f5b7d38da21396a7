#include <algorithm>
#include <cstring>

#include "convert.h"

namespace wl {
namespace {

constexpr int64_t kLanes = 4;
constexpr int kTileVectors = 2;
using Floats = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Doubles = double __attribute__((vector_size(kLanes * 8)));

using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using Signed = int32_t __attribute__((vector_size(kLanes * 4)));

constexpr uint32_t kExponentBias = (127u - 15u) << 23;  // f32's less f16's

inline Bits load_u16(const char* from) {
  Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  return __builtin_convertvector(halves, Bits);
}

inline void store_u16(char* to, Bits value) {
  Halves halves = __builtin_convertvector(value, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

inline Floats load_f16(const char* from) {
  Bits half = load_u16(from), size = half & 0x7FFFu;
  Bits subnormal = (Bits)(__builtin_convertvector((Signed)size, Floats) * 0x1p-24f);
  Bits bits = size < 0x0400u ? subnormal : (size << 13) + kExponentBias;
  bits = size >= 0x7C00u ? (size << 13 | 0x7F800000u) : bits;
  return (Floats)(bits | (half & 0x8000u) << 16);
}

inline void store_f16(char* to, Floats value) {
  Bits size = (Bits)value & 0x7FFFFFFFu;
  // The last place of 0.5f is 2^-24, an f16 subnormal's, so the addition does the rounding.
  Bits subnormal = (Bits)((Floats)size + 0.5f) - 0x3F000000u;
  Bits normal = (size - kExponentBias + 0x0FFFu + (size >> 13 & 1u)) >> 13;
  Bits half = size < 0x38800000u ? subnormal : normal;
  half = size >= 0x477FF000u ? Bits{} + 0x7C00u : half;
  half = size > 0x7F800000u ? Bits{} + 0x7E00u : half;
  store_u16(to, half | ((Bits)value >> 16 & 0x8000u));
}

inline Halves load_i8(const char* from) {
  int8_t __attribute__((vector_size(kLanes))) bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Halves);
}
inline void store_u8(char* to, Bits value) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  Bytes bytes = __builtin_convertvector(value, Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
}
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

#include "simd_kernels.h"

}  // namespace
}  // namespace wl

bool wl::convert_portable(const Run& run) { return convert_any(run); }
bool wl::recode_portable(const Blocks& blocks) { return recode_any(blocks); }
