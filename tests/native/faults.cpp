// Preloaded under the native reader, to make its system calls misbehave.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <mutex>

namespace {
enum Fault { kNone, kShort, kInterrupt, kFail, kFailDirect, kRefuseOpen, kSlow, kBlind, kNarrow };
std::atomic<int> fault, code, calls, injected;
std::atomic<long> from_offset;

int fail(int error) {
  ++injected;
  errno = error;
  return -1;
}
}  // namespace

extern "C" {

// Returns how often the last fault struck.
int inject(int kind, int error, long offset) {
  fault = kind, code = error, from_offset = offset;
  return injected.exchange(0);
}

ssize_t preadv(int descriptor, const iovec* parts, int count, off_t offset) {
  static auto real = reinterpret_cast<decltype(&preadv)>(dlsym(RTLD_NEXT, "preadv"));
  bool direct = fcntl(descriptor, F_GETFL) & O_DIRECT;
  if (fault == kInterrupt && ++calls % 3) return fail(EINTR);
  if (fault == kFail && offset >= from_offset) return fail(code);
  if (fault == kFailDirect && direct) return fail(code);
  if (fault == kSlow) usleep(100000);
  ssize_t got = real(descriptor, parts, count, offset);
  if (fault == kNarrow && got > 0) {  // a mount of 4 MB/s, for all threads together
    static std::mutex link;
    std::lock_guard<std::mutex> turn(link);
    usleep(got / 4);
  }
  if (fault != kShort || got <= code) return got;
  // Report fewer bytes, and spoil the next one, so that a reader that skips it is caught.
  ++injected;
  size_t at = code;
  for (; at >= parts->iov_len; ++parts) at -= parts->iov_len;
  static_cast<char*>(parts->iov_base)[at] ^= 0xFF;
  return code;
}

ssize_t preadv64(int descriptor, const iovec* parts, int count, off64_t offset) {
  return preadv(descriptor, parts, count, offset);
}

// With an `offset` of 1, kBlind has a disk so fast that a read which must not wait never has to.
ssize_t preadv2(int descriptor, const iovec* parts, int count, off_t offset, int flags) {
  static auto real = reinterpret_cast<decltype(&preadv2)>(dlsym(RTLD_NEXT, "preadv2"));
  if (fault == kBlind && from_offset) flags &= ~RWF_NOWAIT;
  return real(descriptor, parts, count, offset, flags);
}

ssize_t preadv64v2(int descriptor, const iovec* parts, int count, off64_t offset, int flags) {
  return preadv2(descriptor, parts, count, offset, flags);
}

// kBlind refuses cachestat, as an old kernel does, and with a `code` also mincore.
long syscall(long number, ...) noexcept {
  constexpr long kCachestat = 451;
  if (fault == kBlind && number == kCachestat) return fail(ENOSYS);
  __builtin_va_list arguments;
  __builtin_va_start(arguments, number);
  long given[6];
  for (long& value : given) value = __builtin_va_arg(arguments, long);
  __builtin_va_end(arguments);
  auto real = reinterpret_cast<long (*)(long, ...)>(dlsym(RTLD_NEXT, "syscall"));
  return real(number, given[0], given[1], given[2], given[3], given[4], given[5]);
}

int mincore(void* start, size_t length, unsigned char* flags) noexcept {
  static auto real = reinterpret_cast<decltype(&mincore)>(dlsym(RTLD_NEXT, "mincore"));
  return fault == kBlind && code ? fail(code) : real(start, length, flags);
}

int open(const char* path, int flags, ...) {
  __builtin_va_list arguments;
  __builtin_va_start(arguments, flags);
  int mode = __builtin_va_arg(arguments, int);
  __builtin_va_end(arguments);
  if (fault == kRefuseOpen && flags & O_DIRECT) return fail(EINVAL);
  if (fault == kInterrupt && flags & O_DIRECT && ++calls % 3) return fail(EINTR);
  return openat(AT_FDCWD, path, flags, mode);
}
}
