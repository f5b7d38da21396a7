// A planned batch of reads, and how one read gets from its file to its destinations.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "convert.h"
#include "file.h"

namespace wl {

// Read and Segment mirror the record types in plan.py, which describes their fields. The segments
// of a read are in order and do not overlap.
struct Read {
  int64_t file, offset, length, aligned_offset, aligned_length, first_segment, end_segment;
  char* image;
};

struct Segment {
  int64_t offset, rows, row_bytes, stride, tensor, position, source_type, target_type;
  char* target;

  int64_t end() const { return offset + (rows - 1) * stride + row_bytes; }
  bool is_plain_copy() const { return source_type == kRaw && rows == 1; }
};

// A path and its stamp, or else the address of bytes that are in memory already.
using Source = std::tuple<std::string, Stamp, uintptr_t>;

struct Batch {
  std::vector<Source> files;
  std::vector<Read> reads;
  std::vector<Segment> segments;
  std::vector<Fusion> fusions;                    // one a tensor, or none at all
  std::unique_ptr<std::atomic<bool>[]> overflow;  // one a segment
  std::atomic<int64_t> bytes_done{0};

  // Guarded by the reader's mutex.
  size_t started = 0, finished = 0;
  int64_t failed_read = -1;
  int error = 0;

  // Delivers a read whose bytes are in memory: file offset `offset` is at `data`.
  void scatter(const Read& read, const char* data, int64_t offset);

  // Delivers a read through the page cache. Plain copies go straight to their destinations, and
  // the rest passes through `block()`, kBlockBytes at a time, so that it is converted from L2.
  void read_buffered(const Read& read, File& file, const std::function<char*()>& block);
  static constexpr int64_t kBlockBytes = 256 << 10;

 private:
  void deliver(int64_t segment, const char* data, int64_t position, int64_t bytes);
  void deliver_rows(int64_t segment, const char* data, int64_t first_row, int64_t rows);
  int64_t read_plain(int64_t first, int64_t end, File& file);
  int64_t read_small(int64_t first, int64_t end, File& file, char* block);
  void read_large(int64_t segment, File& file, char* block);
  const Fusion* fusion_of(const Segment& segment) const;
};

}  // namespace wl
