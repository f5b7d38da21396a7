// Tensors over our own memory. They reach torch as DLPack capsules, which takes no link against
// torch, and gives each a storage of its own in well under a microsecond.
#include <system_error>

#include "bind.h"
#include "memory.h"

namespace wl {
namespace {

constexpr int64_t kTensorAlignment = 64;
// Address space, not memory: a page is only taken when a tensor is written to it.
constexpr int64_t kLargestArena = int64_t{4} << 30, kUnplannedArena = 128 << 20;

// DLPack's DLManagedTensor, flattened.
struct Managed {
  void* data;
  int32_t device_type, device_id, dimensions;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
  void* context;
  void (*deleter)(Managed*);
};
constexpr int32_t kCpu = 1;

struct Owner {
  Managed managed;
  std::vector<int64_t> shape;
  int64_t size;
  std::shared_ptr<Arena> arena;  // one of these two keeps the memory
  std::shared_ptr<Region> file;

  // `type` is DLPack's type code times 256, plus the bits of an element.
  Owner(py::handle dimensions, py::handle type) {
    long packed = type.cast<long>();
    size = (packed & 255) / 8;
    for (py::handle length : py::reinterpret_borrow<py::tuple>(dimensions)) {
      shape.push_back(length.cast<int64_t>());
      size *= shape.back();
    }
    auto destroy = [](Managed* self) { delete static_cast<Owner*>(self->context); };
    managed = {nullptr,
               kCpu,
               0,
               int32_t(shape.size()),
               uint8_t(packed >> 8),
               uint8_t(packed),
               1,
               shape.data(),
               nullptr,
               0,
               this,
               destroy};
  }

  ~Owner() {
    if (arena) arena->release(static_cast<char*>(managed.data) - arena->region().data(), size);
  }
};

py::object to_capsule(std::unique_ptr<Owner> owner) {
  // Whoever takes the tensor renames the capsule, and calls the deleter in their own time.
  PyObject* capsule = PyCapsule_New(&owner->managed, "dltensor", [](PyObject* self) {
    if (!PyCapsule_IsValid(self, "dltensor")) return;
    auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(self, "dltensor"));
    managed->deleter(managed);
  });
  if (!capsule) throw py::error_already_set();
  (void)owner.release();
  return py::reinterpret_steal<py::object>(capsule);
}

// Hands out a load's tensors one after another, so that neighbours share huge pages.
class Allocator {
 public:
  Allocator(int64_t bytes, int64_t tensors) : expected_(bytes + tensors * kTensorAlignment) {}
  ~Allocator() { move_to(nullptr, 0); }

  py::tuple allocate(const py::list& shapes, const py::list& types) {
    py::list capsules;
    py::array_t<int64_t> addresses(shapes.size());
    int64_t* address = addresses.mutable_data();
    for (size_t i = 0; i < shapes.size(); ++i) {
      auto owner = std::make_unique<Owner>(shapes[i].cast<py::tuple>(), types[i]);
      owner->size = round_up(std::max<int64_t>(owner->size, 1), kTensorAlignment);
      if (!arena_ || cursor_ + owner->size > arena_->region().size()) {
        int64_t wanted = expected_ > 0 ? std::min(expected_, kLargestArena) : kUnplannedArena;
        move_to(std::make_shared<Arena>(std::max(owner->size, wanted)), 0);
      }
      arena_->hold(cursor_, owner->size);
      owner->arena = arena_;
      owner->managed.data = arena_->region().data() + cursor_;
      address[i] = reinterpret_cast<int64_t>(owner->managed.data);
      expected_ -= owner->size;
      move_to(arena_, cursor_ + owner->size);
      capsules.append(to_capsule(std::move(owner)));
    }
    return py::make_tuple(capsules, addresses);
  }

 private:
  // The cursor holds its page. Otherwise a tensor dropped on another thread could give the page
  // back just as the next tensor is read into it.
  void move_to(const std::shared_ptr<Arena>& arena, int64_t cursor) {
    if (arena != arena_ || cursor / kHugePage != cursor_ / kHugePage) {
      if (arena) arena->hold(cursor, 1);
      if (arena_) arena_->release(cursor_, 1);
      arena_ = arena;
    }
    cursor_ = cursor;
  }

  std::shared_ptr<Arena> arena_;
  int64_t cursor_ = 0, expected_;
};

py::list map_capsules(int descriptor, int64_t size, const std::vector<int64_t>& offsets,
                      const py::list& shapes, const py::list& types) {
  std::shared_ptr<Region> file;
  try {
    file = std::make_shared<Region>(descriptor, size);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
  py::list capsules;
  for (size_t i = 0; i < offsets.size(); ++i) {
    auto owner = std::make_unique<Owner>(shapes[i].cast<py::tuple>(), types[i]);
    if (offsets[i] < 0 || offsets[i] + owner->size > size)
      throw py::value_error("a tensor lies outside its file");
    owner->file = file;
    owner->managed.data = file->data() + offsets[i];
    capsules.append(to_capsule(std::move(owner)));
  }
  return capsules;
}

}  // namespace

void bind_tensors(py::module_& module) {
  py::class_<Allocator>(module, "NativeAllocator")
      .def(py::init<int64_t, int64_t>())
      .def("allocate", &Allocator::allocate);
  module.def("map_capsules", map_capsules);
}

}  // namespace wl
