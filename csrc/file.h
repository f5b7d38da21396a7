// A checkpoint file as one reader thread sees it: buffered and direct reads that finish or throw.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <tuple>

namespace wl {

constexpr int64_t kDirectAlignment = 4096;

// Inode, size, and the times of the last write and the last change, in nanoseconds. The inode is
// 0 where the file system does not keep it. The last is not compared: a chmod moves it too.
using Stamp = std::tuple<uint64_t, int64_t, int64_t, int64_t>;

struct ReadError {
  int code;  // an errno, or kChanged
};
constexpr int kChanged = -1;

// A system call cannot be cut short, and a load ends only once its calls have. So they start small,
// and grow while they return quickly: a slow mount then cannot hold up Ctrl-C.
struct Pace {
  std::atomic<int64_t> call_bytes{128 << 10};
  std::atomic<bool> stopped{false};
};

// Descriptors are opened on first use and closed with the object, so a load holds two a thread,
// however many shards it has.
class File {
 public:
  File(std::string path, Stamp stamp, Pace& pace)
      : path_(std::move(path)), stamp_(stamp), pace_(pace) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  bool is(const std::string& path, const Stamp& stamp) const {
    return path == path_ && stamp == stamp_;
  }

  // Fills `parts`, which it uses up, through the page cache.
  void read(iovec* parts, int count, int64_t offset);
  void read(char* to, int64_t offset, int64_t length);

  // Reads an aligned range past the page cache. Only its first `needed` bytes must exist.
  // Returns false where the file system or the memory does not take direct reads.
  bool read_direct(char* to, int64_t offset, int64_t length, int64_t needed);

  // For reads through the page cache.
  int descriptor();

  // Throws unless what was read so far came from the file as it was stamped.
  void check_unchanged() const;

 private:
  ssize_t paced_read(int descriptor, iovec* parts, int count, int64_t offset);

  std::string path_;
  Stamp stamp_;
  Pace& pace_;
  int buffered_ = -1, direct_ = -1;
  bool direct_refused_ = false;
};

}  // namespace wl
