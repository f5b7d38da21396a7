#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "bind.h"
#include "reader.h"

namespace wl {
namespace {

template <class Record>
std::vector<Record> copy_records(const py::array& array) {
  if (array.ndim() != 1 || array.itemsize() != sizeof(Record) ||
      !(array.flags() & py::array::c_style))
    throw py::value_error("the records do not have the native layout");
  std::vector<Record> records(array.size());
  if (!records.empty()) std::memcpy(records.data(), array.data(), array.nbytes());
  return records;
}

std::shared_ptr<Batch> make_batch(std::vector<Source> files, const py::array& reads,
                                  const py::array& segments, const py::array& fusions) {
  auto batch = std::make_shared<Batch>();
  batch->files = std::move(files);
  batch->reads = copy_records<Read>(reads);
  batch->segments = copy_records<Segment>(segments);
  batch->fusions = copy_records<Fusion>(fusions);
  batch->overflow.reset(new std::atomic<bool>[batch->segments.size()]());
  return batch;
}

std::vector<int64_t> overflowed(const Batch& batch) {
  std::vector<int64_t> tensors;
  for (size_t i = 0; i < batch.segments.size(); ++i)
    if (batch.overflow[i]) tensors.push_back(batch.segments[i].tensor);
  return tensors;
}

bool is_cached(const std::string& path, const Stamp& stamp) {
  constexpr int64_t kStep = 16 << 20;
  Pace pace;
  File file(path, stamp, pace);
  PageCache page_cache;
  try {
    for (int64_t at = 0, size = std::get<1>(stamp); at < size; at += kStep)
      if (!page_cache.holds(file, at, std::min(kStep, size - at))) return false;
  } catch (const ReadError&) {
    return false;
  }
  return true;
}

// A forked child has a copy of the reader but none of its threads, and the mutex may be held.
class ProcessReader {
 public:
  ProcessReader(const std::string& io, int threads, int cached_threads, int64_t read_bytes,
                bool caller_reads, std::vector<int> cpus)
      : reader_(new Reader({io == "direct" ? Io::kDirect
                            : io == "auto" ? Io::kAuto
                                           : Io::kBuffered,
                            threads, cached_threads, read_bytes, caller_reads, std::move(cpus)})) {}
  ~ProcessReader() {
    if (!is_ours()) (void)reader_.release();
  }

  bool is_ours() const { return process_ == getpid(); }
  Reader& get() const {
    if (!is_ours())
      throw std::runtime_error("a stream cannot go on across a fork; start a new one in the child");
    return *reader_;
  }

 private:
  std::unique_ptr<Reader> reader_;
  pid_t process_ = getpid();
};

}  // namespace

void bind_reader(py::module_& module) {
  using without_gil = py::call_guard<py::gil_scoped_release>;
  module.attr("DIRECT_ALIGNMENT") = kDirectAlignment;
  module.attr("CHANGED") = kChanged;
  module.def("is_cached", is_cached, without_gil());

  py::class_<Batch, std::shared_ptr<Batch>>(module, "NativeBatch")
      .def(py::init(&make_batch))
      .def_property_readonly("bytes_done", [](const Batch& b) { return b.bytes_done.load(); })
      .def_readonly("error", &Batch::error)
      .def_readonly("failed_read", &Batch::failed_read)
      .def("overflowed", overflowed);

  module.def(
      "scatter",
      [](Batch& batch, size_t index, uintptr_t data) {
        const Read& read = batch.reads.at(index);
        batch.scatter(read, reinterpret_cast<const char*>(data), read.offset);
      },
      without_gil());

  py::class_<ProcessReader>(module, "NativeReader")
      .def(py::init<const std::string&, int, int, int64_t, bool, std::vector<int>>())
      .def("submit", [](ProcessReader& r, std::shared_ptr<Batch> b) { r.get().submit(b); })
      .def(
          "wait",
          [](ProcessReader& r, const Batch& b, double seconds) { return r.get().wait(b, seconds); },
          without_gil())
      // With the GIL held: a generator can be closed while the interpreter shuts down, when a
      // thread that lets go of it may never get it back. The wait is one read at most.
      .def("close",
           [](ProcessReader& r) {
             if (r.is_ours()) r.get().close();
           })
      .def_property_readonly("is_cold", [](ProcessReader& r) { return r.get().is_cold(); })
      .def_property_readonly("bytes_read", [](ProcessReader& r) {
        if (!r.is_ours()) return std::pair<int64_t, int64_t>();
        return std::pair(r.get().direct_bytes.load(), r.get().buffered_bytes.load());
      });

  py::class_<Region>(module, "Buffer", py::buffer_protocol())
      .def(py::init([](int64_t size) {
        auto region = std::make_unique<Region>(size);
        region->keep_from_children();
        return region;
      }))
      .def_buffer([](Region& region) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(region.data()), region.size());
      });
}

}  // namespace wl
