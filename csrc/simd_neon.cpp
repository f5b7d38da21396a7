#include "convert.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#include <algorithm>
#include <cstring>

namespace wl {
namespace {

constexpr int64_t kLanes = 4;
constexpr int kTileVectors = 4;
using Floats = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Doubles = double __attribute__((vector_size(kLanes * 8)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

inline uint16x4_t load_halves(const char* from) {
  return vreinterpret_u16_u8(vld1_u8((const uint8_t*)from));
}
inline void store_halves(char* to, uint16x4_t value) {
  vst1_u8((uint8_t*)to, vreinterpret_u8_u16(value));
}

inline Bits load_u16(const char* from) { return (Bits)vmovl_u16(load_halves(from)); }
inline Floats load_f16(const char* from) {
  return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(load_halves(from)));
}
inline void store_u16(char* to, Bits value) { store_halves(to, vmovn_u32((uint32x4_t)value)); }
inline void store_f16(char* to, Floats value) {
  store_halves(to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)value)));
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
inline Floats multiply_add(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

#include "simd_kernels.h"

}  // namespace
}  // namespace wl

bool wl::convert_neon(const Run& run) { return convert_any(run); }
bool wl::recode_neon(const Blocks& blocks) { return recode_any(blocks); }
#endif
