#include "reader.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <cfenv>
#include <chrono>
#include <stdexcept>
#include <system_error>

namespace wl {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kWorthAThread = 1 << 20;  // bytes

// Going to sleep and being woken costs more than most waits on cached data last.
template <class Ready>
void spin(std::unique_lock<std::mutex>& lock, Ready ready) {
  for (auto end = Clock::now() + std::chrono::microseconds(400); !ready() && Clock::now() < end;) {
    lock.unlock();
    do std::this_thread::yield();
    while (!lock.try_lock());
  }
}

// Linux often queues a new thread behind its creator, for milliseconds, while other cores are idle.
void move_off_this_core([[maybe_unused]] std::thread& thread) {
#ifdef __linux__
  cpu_set_t all, others;
  int here = sched_getcpu();
  if (here < 0 || sched_getaffinity(0, sizeof all, &all) != 0 || CPU_COUNT(&all) < 2) return;
  others = all;
  CPU_CLR(here, &others);
  pthread_setaffinity_np(thread.native_handle(), sizeof others, &others);
  pthread_setaffinity_np(thread.native_handle(), sizeof all, &all);
#endif
}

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

Reader::Reader(Settings settings)
    : settings_(std::move(settings)),
      caller_reads_(settings_.caller_reads && settings_.threads != 1) {}

void Reader::submit(std::shared_ptr<Batch> batch) {
  if (batch->reads.empty()) return;
  Lock lock(mutex_);
  if (closed_) throw std::logic_error("the reader is closed");
  unfinished_reads_ += batch->reads.size();
  for (const Read& read : batch->reads) submitted_bytes_ += read.length;
  start_threads();
  queue_.push_back(std::move(batch));
  has_work_.notify_all();
}

bool Reader::wait(const Batch& batch, double seconds) {
  auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  auto over = [&] { return is_over(batch); };
  Lock lock(mutex_);
  if (caller_reads_) {
    // Not once the disk is the limit: its own reads would only delay the next submission.
    auto has_turn = [&] { return !queue_.empty() && (!is_cold_ || threads_.empty()); };
    while (!over() && has_turn() && Clock::now() < deadline) take_turn(lock);
    if (!is_cold_) spin(lock, over);
  }
  return batch_over_.wait_until(lock, deadline, over);
}

// The caller leaves a cold read to the threads: while it read, it could not answer Ctrl-C.
void Reader::take_turn(Lock& lock) {
  if (!is_cold_) {
    std::shared_ptr<Batch> batch = queue_.front();
    const Read& next = batch->reads[batch->started];
    lock.unlock();
    try {
      if (is_cold(*batch, next, caller_)) note_cold_read();
    } catch (const ReadError&) {  // the read itself will report it
    }
    lock.lock();
    if (queue_.empty() || (is_cold_ && !threads_.empty())) return;
  }
  run_next(lock, caller_);
}

void Reader::close() {
  std::vector<std::thread> threads;
  {
    Lock lock(mutex_);
    closed_ = pace_.stopped = true;
    queue_.clear();
    threads.swap(threads_);
  }
  has_work_.notify_all();
  for (std::thread& thread : threads) thread.join();
  caller_.file.reset();
  buffers_.reset();
}

// The caller holds the mutex.
void Reader::start_threads() {
  if (settings_.threads == 0) return;  // the caller reads it all
  if (caller_reads_ && !is_cold_ && submitted_bytes_ < kWorthAThread) return;
  int64_t wanted = settings_.threads;
  if (!is_cold_) wanted = std::min<int64_t>(wanted, settings_.cached_threads) - caller_reads_;
  wanted = std::min(std::max<int64_t>(wanted, 1), unfinished_reads_);
  try {
    while (!closed_ && static_cast<int64_t>(threads_.size()) < wanted) {
      threads_.emplace_back([this] { work(); });
      if (!is_cold_ && settings_.cpus.empty()) move_off_this_core(threads_.back());
    }
  } catch (const std::system_error&) {
    if (threads_.empty() && !caller_reads_) throw;  // at the limit on threads, fewer will do
  }
}

void Reader::note_cold_read() {
  Lock lock(mutex_);
  is_cold_ = true;
  start_threads();
}

// All the buffers are cut from one region, so that even small ones are on huge pages. A direct
// read into ordinary pages is split into so many requests that it runs at less than half the speed.
char* Reader::buffer_of(Worker& worker) {
  if (!worker.buffer) {
    int64_t size = std::max(settings_.read_bytes + 2 * kDirectAlignment, Batch::kBlockBytes);
    Lock lock(mutex_);
    if (!buffers_) {
      buffers_.emplace(size * (settings_.threads + caller_reads_));
      buffers_->keep_from_children();
    }
    worker.buffer = buffers_->data() + size * buffers_taken_++;
  }
  return worker.buffer;
}

void Reader::work() {
  run_on(settings_.cpus);
  Worker worker;
  Lock lock(mutex_);
  auto ready = [&] { return closed_ || !queue_.empty(); };
  while (true) {
    if (!is_cold_) spin(lock, ready);
    has_work_.wait(lock, ready);
    if (closed_) return;
    run_next(lock, worker);
  }
}

void Reader::run_next(Lock& lock, Worker& worker) {
  std::shared_ptr<Batch> batch = queue_.front();
  size_t index = batch->started++;
  if (batch->started == batch->reads.size()) queue_.pop_front();
  lock.unlock();

  // The caller may flush subnormals to zero, and its threads inherit that.
  std::fenv_t environment;
  std::fegetenv(&environment);
  std::fesetenv(FE_DFL_ENV);
  int error = 0;
  try {
    run(*batch, batch->reads[index], worker);
  } catch (const ReadError& failure) {
    error = failure.code;
  } catch (const std::bad_alloc&) {
    error = ENOMEM;
  }
  std::fesetenv(&environment);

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

// It also opens the read's file for the worker.
bool Reader::is_cold(const Batch& batch, const Read& read, Worker& worker) {
  const auto& [path, stamp, address] = batch.files[read.file];
  if (address) return false;
  if (!worker.file || !worker.file->is(path, stamp)) worker.file.emplace(path, stamp, pace_);
  return settings_.io == Io::kDirect || !page_cache_.holds(*worker.file, read.offset, read.length);
}

void Reader::run(Batch& batch, const Read& read, Worker& worker) {
  if (uintptr_t address = std::get<2>(batch.files[read.file])) {
    batch.scatter(read, reinterpret_cast<const char*>(address), 0);
    batch.bytes_done += read.length;
    return;
  }
  bool cold = is_cold(batch, read, worker);
  if (cold) note_cold_read();
  File& file = *worker.file;
  int64_t skew = read.offset - read.aligned_offset;
  char* aligned = nullptr;
  if (cold && settings_.io != Io::kBuffered) aligned = read.image ? read.image : buffer_of(worker);

  if (aligned &&
      file.read_direct(aligned, read.aligned_offset, read.aligned_length, skew + read.length)) {
    if (!read.image) batch.scatter(read, aligned, read.aligned_offset);
    direct_bytes += read.length;
  } else {
    if (read.image) {
      file.read(read.image + skew, read.offset, read.length);
    } else {
      batch.read_buffered(read, file, [&] { return buffer_of(worker); });
    }
    buffered_bytes += read.length;
  }
  // After the read, so that a write during it is caught too.
  file.check_unchanged();
  batch.bytes_done += read.length;
}

}  // namespace wl
