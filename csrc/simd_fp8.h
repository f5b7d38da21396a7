// Decoding and quantising e4m3 in blocks. simd_kernels.h includes this after its own loops.

// Moved up seven bits, an e4m3 is the f16 of 1/256 of its value, subnormals included.
inline Floats load_e4m3(const char* from) {
  Halves half = load_i8(from) << 7 & 0xBF80;
  half |= (half + 0x80) & 0x4000;  // seven ones, a NaN, carry into the exponent's top bit
  return load_f16(reinterpret_cast<const char*>(&half)) * 256.0f;
}

// Ties to even, and saturates. Adding 2^20 times the value's power of two leaves three bits of its
// mantissa in the last places of the sum, so the addition does the rounding.
inline void store_e4m3(char* to, Floats value) {
  constexpr uint32_t kLargest = 0x43E00000u, kLeastNormal = 121u << 23;
  Bits size = magnitude(value);
  size = size < kLargest ? size : Bits{} + kLargest;
  Bits power = size & 0x7F800000u;
  power = power > kLeastNormal ? power : Bits{} + kLeastNormal;
  Bits steps = (Bits)((Floats)size + (Floats)(power + (20u << 23)));
  Bits code = (steps + ((power - kLeastNormal) >> 20)) & 0x7Fu;
  store_u8(to, code | ((Bits)value >> 24 & 0x80u));
}

template <int64_t T>
bool decode_blocks(const Blocks& b) {
  constexpr int64_t out = type_size(T);
  const int64_t rows = b.rows, columns = b.columns, width = b.block_columns;
  const int64_t across = (columns + width - 1) / width;
  Bits overflow{};
  auto decode = [&](const char* from, char* to, float scale) __attribute__((always_inline)) {
    Floats value = load_e4m3(from) * scale;
    if constexpr (T == kF16)
      overflow |= (Bits)(magnitude(value) - kOverflowAt<T> < 0x7F800000u - kOverflowAt<T>);
    store<T>(to, value);
  };
  for (int64_t row = 0; row < rows; ++row) {
    const float* scales = b.scales + row / b.block_rows * across;
    const char* codes = b.codes + row * columns;
    char* values = b.values + row * columns * out;
    for (int64_t at = 0; at < columns;) {
      int64_t end = std::min(at + width, columns);
      float scale = *scales++;
      for (; at + kLanes <= end; at += kLanes) {
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(values) + at * out + 2048), 1);
        decode(codes + at, values + at * out, scale);
      }
      if (at < end) {
        char from[kLanes] = {}, to[kLanes * out];
        std::memcpy(from, codes + at, end - at);
        decode(from, to, scale);
        std::memcpy(values + at * out, to, (end - at) * out);
      }
      at = end;
    }
  }
  return any(overflow);
}

template <int64_t T>
inline float rounded_to(float value) {
  char stored[kLanes * 8];
  Bits finite;
  store<T>(stored, value - Floats{});
  return load<T>(stored, finite)[0];
}

// Magnitudes are compared as integers, so that a NaN is the largest and shows in the scale.
template <int64_t S>
inline Bits largest_of(const char* values, int64_t count, Bits most) {
  constexpr int64_t in = type_size(S);
  Bits finite;
  int64_t at = 0;
  if constexpr (in == 2) {  // as stored, in vectors of half the width
    using Signed = int16_t __attribute__((vector_size(kLanes * 2)));
    Signed largest{}, size;
    for (; at + kLanes <= count; at += kLanes) {
      std::memcpy(&size, values + at * in, sizeof size);
      size &= 0x7FFF;
      largest = size > largest ? size : largest;
    }
    Bits wide = (Bits)load<S>(reinterpret_cast<const char*>(&largest), finite);
    most = wide > most ? wide : most;
  }
  for (; at + kLanes <= count; at += kLanes) {
    Bits size = magnitude(load<S>(values + at * in, finite));
    most = size > most ? size : most;
  }
  if (at < count) {
    char tail[kLanes * in] = {};
    std::memcpy(tail, values + at * in, (count - at) * in);
    Bits size = magnitude(load<S>(tail, finite));
    most = size > most ? size : most;
  }
  return most;
}

// Both passes go along whole rows: down a block, rows of a power of two would share cache sets.
template <int64_t S>
void encode_blocks(const Blocks& b) {
  constexpr int64_t in = type_size(S), kAtOnce = 256;
  const int64_t columns = b.columns, width = b.block_columns;
  const int64_t across = (columns + width - 1) / width;
  Bits most[kAtOnce], finite;
  for (int64_t top = 0; top < b.rows; top += b.block_rows) {
    int64_t bottom = std::min(top + b.block_rows, b.rows);
    float* scales = b.scales + top / b.block_rows * across;
    for (int64_t first = 0; first < across; first += kAtOnce) {
      int64_t count = std::min(kAtOnce, across - first);
      std::fill_n(most, count, Bits{});
      for (int64_t row = top; row < bottom; ++row) {
        const char* values = b.values + row * columns * in;
        for (int64_t i = 0, at = first * width; i < count; ++i, at += width)
          most[i] = largest_of<S>(values + at * in, std::min(width, columns - at), most[i]);
      }
      for (int64_t i = 0; i < count; ++i) {
        uint32_t bits = 0;
        for (int64_t lane = 0; lane < kLanes; ++lane) bits = std::max(bits, +most[i][lane]);
        float scale;
        std::memcpy(&scale, &bits, sizeof scale);
        scale /= 448.0f;
        if (b.scale_type == kBF16) scale = rounded_to<kBF16>(scale);
        if (b.scale_type == kF16) scale = rounded_to<kF16>(scale);
        scales[first + i] = scale == 0 ? b.empty_scale : scale;
      }
    }
    for (int64_t row = top; row < bottom; ++row) {
      const char* values = b.values + row * columns * in;
      char* codes = b.codes + row * columns;
      for (int64_t i = 0, at = 0; i < across; ++i) {
        int64_t end = std::min(at + width, columns);
        float scale = scales[i];
        for (; at + kLanes <= end; at += kLanes)
          store_e4m3(codes + at, load<S>(values + at * in, finite) / scale);
        if (at < end) {
          char from[kLanes * in] = {}, to[kLanes];
          std::memcpy(from, values + at * in, (end - at) * in);
          store_e4m3(to, load<S>(from, finite) / scale);
          std::memcpy(codes + at, to, end - at);
        }
        at = end;
      }
    }
  }
}

template <int64_t T>
bool recode_as(const Blocks& blocks) {
  if (!blocks.encodes) return decode_blocks<T>(blocks);
  encode_blocks<T>(blocks);
  return false;
}

inline bool recode_any(const Blocks& blocks) {
  switch (blocks.value_type) {
    case kF64: return recode_as<kF64>(blocks);
    case kF32: return recode_as<kF32>(blocks);
    case kF16: return recode_as<kF16>(blocks);
    default: return recode_as<kBF16>(blocks);
  }
}
