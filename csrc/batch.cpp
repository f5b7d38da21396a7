#include "batch.h"

#include <algorithm>
#include <cstring>

namespace wl {

const Fusion* Batch::fusion_of(const Segment& segment) const {
  return fusions.empty() || !fusions[segment.tensor].rank ? nullptr : &fusions[segment.tensor];
}

// `position` counts stored bytes from the start of the segment, without the gaps between rows.
void Batch::deliver(int64_t index, const char* data, int64_t position, int64_t bytes) {
  const Segment& s = segments[index];
  if (s.source_type == kRaw) {
    if (s.target + position != data) std::memcpy(s.target + position, data, bytes);
    return;
  }
  int64_t size = type_size(s.source_type);
  char* target = s.target + position / size * type_size(s.target_type);
  if (convert({data, target, s.source_type, s.target_type, (s.position + position) / size,
               bytes / size, fusion_of(s)}))
    overflow[index] = true;
}

void Batch::deliver_rows(int64_t index, const char* data, int64_t first_row, int64_t rows) {
  const Segment& s = segments[index];
  for (int64_t row = 0; row < rows; ++row)
    deliver(index, data + row * s.stride, (first_row + row) * s.row_bytes, s.row_bytes);
}

void Batch::scatter(const Read& read, const char* data, int64_t offset) {
  for (int64_t i = read.first_segment; i < read.end_segment; ++i)
    deliver_rows(i, data + (segments[i].offset - offset), 0, segments[i].rows);
}

void Batch::read_buffered(const Read& read, File& file, const std::function<char*()>& block) {
  for (int64_t i = read.first_segment; i < read.end_segment;) {
    if (segments[i].is_plain_copy()) {
      i = read_plain(i, read.end_segment, file);
    } else if (segments[i].end() - segments[i].offset <= kBlockBytes) {
      i = read_small(i, read.end_segment, file, block());
    } else {
      read_large(i++, file, block());
    }
  }
}

// Neighbouring plain copies share one system call. The gaps between them are thrown away.
int64_t Batch::read_plain(int64_t first, int64_t end, File& file) {
  char gaps[1024];
  constexpr int kMostParts = 1024;  // IOV_MAX
  iovec parts[kMostParts];
  int count = 0;
  int64_t i = first;
  for (int64_t at = segments[first].offset; i < end && count + 2 <= kMostParts; ++i) {
    const Segment& s = segments[i];
    int64_t gap = s.offset - at;
    if (!s.is_plain_copy() || gap > int64_t{sizeof gaps}) break;
    if (gap) parts[count++] = {gaps, static_cast<size_t>(gap)};
    parts[count++] = {s.target, static_cast<size_t>(s.row_bytes)};
    at = s.end();
  }
  file.read(parts, count, segments[first].offset);
  return i;
}

int64_t Batch::read_small(int64_t first, int64_t end, File& file, char* block) {
  int64_t start = segments[first].offset, last = first;
  while (last < end && segments[last].end() - start <= kBlockBytes) ++last;
  file.read(block, start, segments[last - 1].end() - start);
  for (int64_t i = first; i < last; ++i)
    deliver_rows(i, block + (segments[i].offset - start), 0, segments[i].rows);
  return last;
}

void Batch::read_large(int64_t index, File& file, char* block) {
  const Segment& s = segments[index];
  if (s.rows > 1 && s.stride <= kBlockBytes) {
    for (int64_t row = 0, most = kBlockBytes / s.stride; row < s.rows; row += most) {
      int64_t rows = std::min(most, s.rows - row);
      int64_t start = s.offset + row * s.stride;
      file.read(block, start, std::min(rows * s.stride, s.end() - start));
      deliver_rows(index, block, row, rows);
    }
    return;
  }
  // Fusion is fastest on four whole rows at a time, so blocks end where such a group does.
  const Fusion* fusion = fusion_of(s);
  int64_t group = fusion ? 4 * fusion->columns * type_size(s.source_type) : kBlockBytes;
  for (int64_t row = 0; row < s.rows; ++row) {
    for (int64_t at = 0, bytes; at < s.row_bytes; at += bytes) {
      int64_t position = row * s.row_bytes + at;
      bytes = kBlockBytes;
      if (group < kBlockBytes) bytes -= (s.position + position + bytes) % group;
      bytes = std::min(bytes, s.row_bytes - at);
      file.read(block, s.offset + row * s.stride + at, bytes);
      deliver(index, block, position, bytes);
    }
  }
}

}  // namespace wl
