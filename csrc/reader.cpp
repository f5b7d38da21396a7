#include "reader.h"

#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <cfenv>
#include <chrono>
#include <stdexcept>
#include <system_error>

namespace wl {
namespace {

bool is_over(const Batch& batch) {
  return batch.finished == batch.started && (batch.error || batch.started == batch.reads.size());
}

}  // namespace

void run_on(const std::vector<int>& cpus) {
#ifdef __linux__
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  if (!cpus.empty()) sched_setaffinity(0, sizeof set, &set);
#endif
}

Reader::Reader(Io io, int threads, int cached_threads, std::vector<int> cpus)
    : io_(io),
      most_threads_(threads),
      cpus_(std::move(cpus)),
      wanted_threads_(std::min(threads, cached_threads)) {}

void Reader::submit(std::shared_ptr<Batch> batch) {
  if (batch->reads.empty()) return;
  std::lock_guard lock(mutex_);
  if (closed_) throw std::logic_error("the reader is closed");
  unfinished_reads_ += batch->reads.size();
  start_threads();
  queue_.push_back(std::move(batch));
  has_work_.notify_all();
}

bool Reader::wait(const Batch& batch, double seconds) {
  std::unique_lock lock(mutex_);
  return batch_over_.wait_for(lock, std::chrono::duration<double>(seconds),
                              [&] { return is_over(batch); });
}

void Reader::close() {
  std::vector<std::thread> threads;
  {
    std::lock_guard lock(mutex_);
    closed_ = true;
    queue_.clear();
    threads.swap(threads_);
  }
  has_work_.notify_all();
  for (std::thread& thread : threads) thread.join();
}

// The caller holds the mutex.
void Reader::start_threads() {
  try {
    while (!closed_ && threads_.size() < std::min(wanted_threads_, unfinished_reads_))
      threads_.emplace_back([this] { work(); });
  } catch (const std::system_error&) {
    if (threads_.empty()) throw;  // at the limit on threads, fewer will do
  }
}

void Reader::note_cold_read() {
  std::lock_guard lock(mutex_);
  wanted_threads_ = most_threads_;
  start_threads();
}

char* Reader::Worker::reserve(int64_t size) {
  if (!buffer || buffer->size() < size) {
    // A power of two, as the longest read is, and the slack that alignment can add to it.
    constexpr int64_t kSlack = 2 * kDirectAlignment;
    int64_t rounded = kSlack;
    while (rounded + kSlack < size) rounded *= 2;
    buffer.emplace(rounded + kSlack);
    buffer->keep_from_children();
  }
  return buffer->data();
}

void Reader::work() {
  run_on(cpus_);
  // The caller may flush subnormals to zero, and a new thread inherits that.
  std::fesetenv(FE_DFL_ENV);
  Worker worker;
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return closed_ || !queue_.empty(); });
    if (closed_) return;
    std::shared_ptr<Batch> batch = queue_.front();
    size_t index = batch->started++;
    if (batch->started == batch->reads.size()) queue_.pop_front();
    lock.unlock();

    int error = 0;
    try {
      run(*batch, batch->reads[index], worker);
    } catch (const ReadError& failure) {
      error = failure.code;
    } catch (const std::bad_alloc&) {
      error = ENOMEM;
    }

    lock.lock();
    --unfinished_reads_;
    ++batch->finished;
    if (error && !batch->error) {
      batch->error = error;
      batch->failed_read = index;
      queue_.erase(std::remove(queue_.begin(), queue_.end(), batch), queue_.end());
    }
    if (is_over(*batch)) batch_over_.notify_all();
  }
}

void Reader::run(Batch& batch, const Read& read, Worker& worker) {
  const auto& [path, stamp, address] = batch.files[read.file];
  if (address) {
    batch.scatter(read, reinterpret_cast<const char*>(address), 0);
    batch.bytes_done += read.length;
    return;
  }
  if (!worker.file || !worker.file->is(path, stamp)) worker.file.emplace(path, stamp);
  File& file = *worker.file;

  bool cold = io_ == Io::kDirect || !file.is_cached(read.offset, read.length);
  if (cold) note_cold_read();
  int64_t skew = read.offset - read.aligned_offset;
  char* aligned = nullptr;
  if (cold && io_ != Io::kBuffered)
    aligned = read.image ? read.image : worker.reserve(read.aligned_length);

  if (aligned &&
      file.read_direct(aligned, read.aligned_offset, read.aligned_length, skew + read.length)) {
    if (!read.image) batch.scatter(read, aligned, read.aligned_offset);
    direct_bytes += read.length;
  } else {
    if (read.image) {
      file.read(read.image + skew, read.offset, read.length);
    } else {
      batch.read_buffered(read, file, worker.reserve(Batch::kBlockBytes));
    }
    buffered_bytes += read.length;
  }
  // After the read, so that a write during it is caught too.
  file.check_unchanged();
  batch.bytes_done += read.length;
}

}  // namespace wl
