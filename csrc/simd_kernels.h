// The cast and fusion loops, written once. Each simd_*.cpp includes this inside an anonymous
// namespace, after defining for its instruction set:
//   Floats, Bits, Doubles, Halves   vectors of kLanes floats, uint32, doubles and uint16
//   kTileVectors                    how many vectors of a row the registers can accumulate
//   load_i8, store_u8, load_u16, store_u16, load_f16, store_f16, multiply_add

inline Bits magnitude(Floats value) { return (Bits)value & 0x7FFFFFFFu; }

// `finite` marks the lanes that were finite as stored.
template <int64_t T>
inline Floats load(const char* from, Bits& finite) {
  Floats value;
  if constexpr (T == kF64) {
    // Through f32, as torch does, even though f16 and bf16 are then rounded twice.
    Doubles wide;
    std::memcpy(&wide, from, sizeof wide);
    finite = (Bits)(__builtin_convertvector(wide * 0.0, Floats) == 0.0f);
    return __builtin_convertvector(wide, Floats);
  } else if constexpr (T == kF32) {
    std::memcpy(&value, from, sizeof value);
  } else if constexpr (T == kF16) {
    value = load_f16(from);
  } else {
    value = (Floats)(load_u16(from) << 16);
  }
  finite = (Bits)(magnitude(value) < 0x7F800000u);
  return value;
}

template <int64_t T>
inline void store(char* to, Floats value) {
  if constexpr (T == kF64) {
    Doubles wide = __builtin_convertvector(value, Doubles);
    std::memcpy(to, &wide, sizeof wide);
  } else if constexpr (T == kF32) {
    std::memcpy(to, &value, sizeof value);
  } else if constexpr (T == kF16) {
    store_f16(to, value);
  } else {
    // Ties to even on the bits: AVX-512's own bf16 instruction flushes subnormals.
    Bits bits = (Bits)value;
    Bits rounded = (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
    store_u16(to, magnitude(value) > 0x7F800000u ? Bits{} + 0x7FC0u : rounded);
  }
}

// The smallest f32 magnitude that rounds to infinity in T.
template <int64_t T>
constexpr uint32_t kOverflowAt = T == kF16    ? 0x477FF000u
                                 : T == kBF16 ? 0x7F7F8000u
                                              : 0x7F800000u;

// This and its callers are always inlined: `lanes` must be a constant, or each load is a call.
[[gnu::always_inline]] inline Floats load_floats(const float* from, int64_t lanes) {
  Floats value{};
  std::memcpy(&value, from, lanes * sizeof(float));
  return value;
}

inline bool any(Bits mask) {
  uint32_t found = 0;
  for (int64_t lane = 0; lane < kLanes; ++lane) found |= mask[lane];
  return found != 0;
}

// Stores adjust(value, index, lanes) for `count` elements, and returns the lanes that overflowed.
template <int64_t S, int64_t T, class Adjust>
[[gnu::always_inline]] inline Bits transform(const char* source, char* target, int64_t count,
                                             Adjust adjust) {
  constexpr int64_t in = type_size(S), out = type_size(T);
  Bits overflow{}, finite;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Floats value = adjust(load<S>(source + i * in, finite), i, kLanes);
    overflow |= finite & (Bits)(magnitude(value) >= kOverflowAt<T>);
    store<T>(target + i * out, value);
  }
  if (int64_t lanes = count - i) {
    char tail[kLanes * 8] = {};
    std::memcpy(tail, source + i * in, lanes * in);
    Floats value = adjust(load<S>(tail, finite), i, lanes);
    overflow |= finite & (Bits)(magnitude(value) >= kOverflowAt<T>);
    store<T>(tail, value);
    std::memcpy(target + i * out, tail, lanes * out);
  }
  return overflow;
}

constexpr int64_t kTileRows = 4, kTileColumns = 256;
using Tile = float[kTileRows][kTileColumns];

// Walks over the rows that come next, a little with each step of the multiplication. Otherwise the
// arithmetic and the waits for memory would take turns.
struct Lookahead {
  uintptr_t source, target, source_step, target_step;

  void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(source += source_step), 0, 2);
    __builtin_prefetch(reinterpret_cast<const void*>(target += target_step), 1, 2);
  }
};

// Every element sums over the rank in the same order whatever the tile's shape, so the result does
// not depend on where a tensor was cut into reads.
template <int Rows, int Vectors>
[[gnu::always_inline]] inline void multiply_block(const Fusion& f, const float* up,
                                                  const float* down, int64_t lanes, Tile& tile,
                                                  int64_t at, Lookahead& ahead) {
  Floats sums[Rows][Vectors] = {};
  for (int64_t k = 0; k < f.rank; ++k, down += f.columns) {
    ahead.advance();
    Floats row[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) row[v] = load_floats(down + at + v * kLanes, lanes);
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      Floats factor = up[r * f.rank + k] - Floats{};
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(factor, row[v], sums[r][v]);
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      Floats sum = sums[r][v];
      std::memcpy(&tile[r][at + v * kLanes], &sum, sizeof sum);
    }
  }
}

template <int Rows>
void multiply(const Fusion& f, int64_t row, int64_t column, int64_t width, Tile& tile,
              Lookahead& shared) {
  Lookahead ahead = shared;  // so that it stays in registers
  const float* up = f.up + row * f.rank;
  const float* down = f.down + row / f.group_rows * f.rank * f.columns + column;
  int64_t at = 0;
  for (; at + kTileVectors * kLanes <= width; at += kTileVectors * kLanes)
    multiply_block<Rows, kTileVectors>(f, up, down, kLanes, tile, at, ahead);
  for (; at + kLanes <= width; at += kLanes)
    multiply_block<Rows, 1>(f, up, down, kLanes, tile, at, ahead);
  if (at < width) multiply_block<Rows, 1>(f, up, down, width - at, tile, at, ahead);
  shared = ahead;
}

template <int64_t S, int64_t T>
Bits fuse(const Run& run) {
  const Fusion& f = *run.fusion;
  alignas(64) Tile tile;
  Bits overflow{};
  for (int64_t done = 0; done < run.count;) {
    int64_t row = (run.first + done) / f.columns, begin = (run.first + done) % f.columns;
    int64_t left = run.count - done, length = std::min(f.columns - begin, left);
    bool whole_tile = begin == 0 && left >= kTileRows * f.columns &&
                      row % f.group_rows + kTileRows <= f.group_rows;
    int64_t rows = whole_tile ? kTileRows : 1;
    int64_t next = done + rows * length, block = rows * kTileVectors * kLanes;
    Lookahead ahead{
        uintptr_t(run.source) + next * type_size(S), uintptr_t(run.target) + next * type_size(T),
        uintptr_t(block * type_size(S) / f.rank), uintptr_t(block * type_size(T) / f.rank)};
    for (int64_t at = 0; at < length; at += kTileColumns) {
      int64_t width = std::min(kTileColumns, length - at);
      (whole_tile ? multiply<kTileRows> : multiply<1>)(f, row, begin + at, width, tile, ahead);
      const float* column_scale = f.column_scale ? f.column_scale + begin + at : nullptr;
      for (int64_t r = 0; r < rows; ++r) {
        int64_t element = done + r * f.columns + at;
        const float* delta = tile[r];
        float row_scale = f.row_scale ? f.row_scale[row + r] : 1.0f;
        overflow |= transform<S, T>(
            run.source + element * type_size(S), run.target + element * type_size(T), width,
            [=](Floats weight, int64_t i, int64_t lanes) {
              Floats sum = (weight + load_floats(delta + i, lanes)) * row_scale;
              return column_scale ? sum * load_floats(column_scale + i, lanes) : sum;
            });
      }
    }
    done = next;
  }
  return overflow;
}

template <int64_t S, int64_t T>
bool cast(const char* source, char* target, int64_t count) {
  constexpr int64_t in = type_size(S), out = type_size(T), step = 2 * kLanes;
  // A value overflows if its magnitude is from kOverflowAt to just under infinity. Smaller ones
  // wrap around, so the least distance above kOverflowAt tells. An f64 needs the fuller check.
  Bits least = ~Bits{}, unused;
  int64_t i = 0;
  for (; S != kF64 && i + step <= count; i += step) {
    // The processor's own prefetching stops at every 4 KiB.
    for (int64_t at = 0; at < step * in; at += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(source) + i * in + at + 2048), 0);
    for (int64_t at = 0; at < step * out; at += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(target) + i * out + at + 2048), 1);
    for (int64_t at = i; at < i + step; at += kLanes) {
      Floats value = load<S>(source + at * in, unused);
      Bits above = magnitude(value) - kOverflowAt<T>;
      least = above < least ? above : least;
      store<T>(target + at * out, value);
    }
  }
  auto keep = [](Floats value, int64_t, int64_t) { return value; };
  Bits rest = transform<S, T>(source + i * in, target + i * out, count - i, keep);
  return any(rest | (Bits)(least < 0x7F800000u - kOverflowAt<T>));
}

template <int64_t S, int64_t T>
bool convert_pair(const Run& run) {
  return run.fusion ? any(fuse<S, T>(run)) : cast<S, T>(run.source, run.target, run.count);
}

template <int64_t S>
bool convert_from(const Run& run) {
  switch (run.target_type) {
    case kF64: return convert_pair<S, kF64>(run);
    case kF32: return convert_pair<S, kF32>(run);
    case kF16: return convert_pair<S, kF16>(run);
    default: return convert_pair<S, kBF16>(run);
  }
}

inline bool convert_any(const Run& run) {
  switch (run.source_type) {
    case kF64: return convert_from<kF64>(run);
    case kF32: return convert_from<kF32>(run);
    case kF16: return convert_from<kF16>(run);
    default: return convert_from<kBF16>(run);
  }
}

#include "simd_fp8.h"
