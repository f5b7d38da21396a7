// Tensors over our own memory. They reach torch as DLPack capsules, which takes no link against
// torch, and gives each a storage of its own in well under a microsecond.
#include <system_error>

#include "bind.h"
#include "memory.h"

namespace wl {
namespace {

constexpr int64_t kTensorAlignment = 64;
// Address space, not memory: a page is only taken when a tensor is written to it.
constexpr int64_t kLargestArena = int64_t{4} << 30, kUnplannedArena = 16 << 20;
// Tensors share pages only with others of about their size. Otherwise whoever keeps the small
// ones would keep a huge page for each.
constexpr int64_t kSmall = 32 << 10, kLarge = 1 << 20;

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

  py::tuple allocate(const py::list& shapes, const py::list& types) {
    py::list capsules;
    py::array_t<int64_t> addresses(shapes.size());
    int64_t* address = addresses.mutable_data();
    for (size_t i = 0; i < shapes.size(); ++i) {
      auto owner = std::make_unique<Owner>(shapes[i].cast<py::tuple>(), types[i]);
      owner->size = round_up(std::max<int64_t>(owner->size, 1), kTensorAlignment);
      Cursor& cursor = cursors_[(owner->size >= kSmall) + (owner->size >= kLarge)];
      if (!cursor.arena || cursor.at + owner->size > cursor.arena->region().size()) {
        int64_t wanted = kUnplannedArena;
        if (expected_ > 0 && owner->size >= kLarge) wanted = std::min(expected_, kLargestArena);
        cursor.move_to(std::make_shared<Arena>(round_up(std::max(owner->size, wanted), kHugePage)),
                       0);
      }
      cursor.arena->hold(cursor.at, owner->size);
      owner->arena = cursor.arena;
      owner->managed.data = cursor.arena->region().data() + cursor.at;
      address[i] = reinterpret_cast<int64_t>(owner->managed.data);
      expected_ -= owner->size;
      cursor.move_to(cursor.arena, cursor.at + owner->size);
      capsules.append(to_capsule(std::move(owner)));
    }
    return py::make_tuple(capsules, addresses);
  }

 private:
  // A cursor holds its page. Otherwise a tensor dropped on another thread could give the page
  // back just as the next tensor is read into it.
  struct Cursor {
    std::shared_ptr<Arena> arena;
    int64_t at = 0;

    ~Cursor() { move_to(nullptr, 0); }
    void move_to(const std::shared_ptr<Arena>& next, int64_t place) {
      if (next != arena || place / kHugePage != at / kHugePage) {
        if (next) next->hold(place, 1);
        if (arena) arena->release(at, 1);
        arena = next;
      }
      at = place;
    }
  };

  Cursor cursors_[3];
  int64_t expected_;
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
