#include "file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <optional>
#include <vector>

namespace wl {
namespace {

int open_file(const std::string& path, int flags) {
  int descriptor;
  do descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | flags);
  while (descriptor < 0 && errno == EINTR);
  return descriptor;
}

Stamp stamp_of(const struct stat& status) {
  auto nanoseconds = [](const timespec& time) { return time.tv_sec * 1000000000LL + time.tv_nsec; };
#ifdef __APPLE__
  return {status.st_ino, status.st_size, nanoseconds(status.st_mtimespec),
          nanoseconds(status.st_ctimespec)};
#else
  return {status.st_ino, status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
#endif
}

#ifdef __linux__
bool mostly(int64_t cached, int64_t pages) { return cached * 4 >= pages * 3; }

// Linux 6.5 and later. Older headers do not name the call.
std::optional<bool> ask_cachestat(int descriptor, int64_t offset, int64_t length, int64_t pages) {
  constexpr long kCachestat = 451;
  int64_t range[2] = {offset, length}, counts[5];
  if (syscall(kCachestat, descriptor, range, counts, 0) != 0) return std::nullopt;
  // An overlay file system has no pages of its own, so there "none" proves nothing.
  if (counts[0] == 0) return std::nullopt;
  return mostly(counts[0], pages);
}

std::optional<bool> ask_mincore(int descriptor, int64_t offset, int64_t length, int64_t pages) {
  // To anyone but its owner, the kernel reports every page of a read-only file as cached.
  struct stat status;
  if (fstat(descriptor, &status) != 0 || (geteuid() != 0 && geteuid() != status.st_uid))
    return std::nullopt;
  void* mapped = mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor, offset);
  if (mapped == MAP_FAILED) return std::nullopt;
  std::vector<unsigned char> flags(pages);
  bool answered = mincore(mapped, length, flags.data()) == 0;
  munmap(mapped, length);
  if (!answered) return std::nullopt;
  return mostly(std::count_if(flags.begin(), flags.end(), [](int flag) { return flag & 1; }),
                pages);
}

// A miss brings its page into the cache, so the page that is tried changes from load to load.
bool try_one_page(int descriptor, int64_t offset, int64_t length) {
  uint64_t noise =
      std::chrono::steady_clock::now().time_since_epoch().count() * 0x9E3779B97F4A7C15u;
  char byte;
  iovec part{&byte, 1};
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
  bool missed = preadv2(descriptor, &part, 1, offset + (noise >> 16) % length, RWF_NOWAIT) < 0 &&
                errno == EAGAIN;
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_NORMAL);
  return !missed;
}
#endif

}  // namespace

File::~File() {
  if (buffered_ >= 0) close(buffered_);
  if (direct_ >= 0) close(direct_);
}

int File::buffered() {
  if (buffered_ < 0 && (buffered_ = open_file(path_, 0)) < 0) throw ReadError{errno};
  return buffered_;
}

void File::read(iovec* parts, int count, int64_t offset) {
  while (count > 0) {
    ssize_t got = preadv(buffered(), parts, count, offset);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) throw ReadError{errno};
    if (got == 0) throw ReadError{kChanged};  // its size was checked when it was opened
    offset += got;
    for (; count > 0 && static_cast<size_t>(got) >= parts->iov_len; ++parts, --count)
      got -= parts->iov_len;
    if (count > 0) *parts = {static_cast<char*>(parts->iov_base) + got, parts->iov_len - got};
  }
}

void File::read(char* to, int64_t offset, int64_t length) {
  iovec part{to, static_cast<size_t>(length)};
  read(&part, 1, offset);
}

bool File::read_direct(char* to, int64_t offset, int64_t length, int64_t needed) {
#ifdef __linux__
  if (direct_ < 0 && !direct_refused_) direct_refused_ = (direct_ = open_file(path_, O_DIRECT)) < 0;
  for (int64_t done = 0; !direct_refused_;) {
    iovec part{to + done, static_cast<size_t>(length - done)};
    ssize_t got = preadv(direct_, &part, 1, offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0 && errno != EINVAL && errno != EFAULT && errno != ENOMEM) throw ReadError{errno};
    if (got >= 0 && done + got >= needed) return true;
    // After a short read, go on from the last whole block. Without one, only buffered reads can.
    direct_refused_ = got < kDirectAlignment;
    done += got / kDirectAlignment * kDirectAlignment;
  }
#endif
  return false;
}

bool File::is_cached(int64_t offset, int64_t length) {
#ifdef __linux__
  int64_t page = sysconf(_SC_PAGESIZE), start = offset / page * page;
  int64_t span = offset + length - start, pages = (span + page - 1) / page;
  if (auto answer = ask_cachestat(buffered(), start, span, pages)) return *answer;
  if (auto answer = ask_mincore(buffered(), start, span, pages)) return *answer;
  return try_one_page(buffered(), offset, length);
#else
  return true;
#endif
}

void File::check_unchanged() const {
  for (int descriptor : {buffered_, direct_}) {
    if (descriptor < 0) continue;
    struct stat status;
    if (fstat(descriptor, &status) != 0) throw ReadError{errno};
    if (stamp_of(status) != stamp_) throw ReadError{kChanged};
  }
}

}  // namespace wl
