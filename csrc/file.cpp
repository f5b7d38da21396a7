#include "file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>

namespace wl {
namespace {

int open_file(const std::string& path, int flags) {
  int descriptor;
  do descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | flags);
  while (descriptor < 0 && errno == EINTR);
  return descriptor;
}

bool matches(const struct stat& status, const Stamp& stamp) {
#ifdef __APPLE__
  const timespec& written = status.st_mtimespec;
#else
  const timespec& written = status.st_mtim;
#endif
  uint64_t inode = std::get<0>(stamp);
  return (inode == 0 || inode == status.st_ino) && std::get<1>(stamp) == status.st_size &&
         std::get<2>(stamp) == written.tv_sec * 1000000000LL + written.tv_nsec;
}

}  // namespace

File::~File() {
  if (buffered_ >= 0) close(buffered_);
  if (direct_ >= 0) close(direct_);
}

int File::descriptor() {
  if (buffered_ < 0 && (buffered_ = open_file(path_, 0)) < 0) throw ReadError{errno};
  return buffered_;
}

ssize_t File::paced_read(int descriptor, iovec* parts, int count, int64_t offset) {
  using namespace std::chrono;
  if (pace_.stopped) throw ReadError{ECANCELED};
  int64_t most = pace_.call_bytes, before = 0;
  int last = 0;
  while (last + 1 < count && before + static_cast<int64_t>(parts[last].iov_len) < most)
    before += parts[last++].iov_len;
  size_t whole = parts[last].iov_len;
  parts[last].iov_len = std::min<size_t>(whole, most - before);
  auto start = steady_clock::now();
  ssize_t got = preadv(descriptor, parts, last + 1, offset);
  auto taken = steady_clock::now() - start;
  parts[last].iov_len = whole;
  if (got == most && taken < milliseconds(200))
    pace_.call_bytes.compare_exchange_strong(most, 2 * most);
  if (most > 64 << 10 && taken > milliseconds(600))
    pace_.call_bytes.compare_exchange_strong(most, most / 2);
  return got;
}

void File::read(iovec* parts, int count, int64_t offset) {
  while (count > 0) {
    ssize_t got = paced_read(descriptor(), parts, count, offset);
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
    ssize_t got = paced_read(direct_, &part, 1, offset + done);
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

void File::check_unchanged() const {
  for (int opened : {buffered_, direct_}) {
    if (opened < 0) continue;
    struct stat status;
    if (fstat(opened, &status) != 0) throw ReadError{errno};
    if (!matches(status, stamp_)) throw ReadError{kChanged};
  }
}

}  // namespace wl
