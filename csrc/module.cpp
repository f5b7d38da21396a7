#include "bind.h"
#include "convert.h"

namespace wl {
namespace {

// Instances of a slotted dataclass, from one list a field. Ten times as fast as calling a frozen
// class, which matters at 100,000 tensors. Their fields form no cycles, so the collector need not
// visit them.
py::list make_records(const py::type& type, const py::dict& columns) {
  auto* kind = reinterpret_cast<PyTypeObject*>(type.ptr());
  std::vector<std::pair<py::object, py::list>> fields;
  for (auto [name, values] : columns) fields.emplace_back(type.attr(name), values.cast<py::list>());
  size_t count = fields.at(0).second.size();
  for (const auto& [slot, values] : fields) {
    if (!Py_IS_TYPE(slot.ptr(), &PyMemberDescr_Type) || values.size() != count)
      throw py::value_error("each column must fill a slot of every record");
  }
  py::list records;
  for (size_t i = 0; i < count; ++i) {
    auto record = py::reinterpret_steal<py::object>(kind->tp_alloc(kind, 0));
    if (!record) throw py::error_already_set();
    for (const auto& [slot, values] : fields) {
      PyObject* value = PyList_GET_ITEM(values.ptr(), i);
      if (PyMemberDescr_Type.tp_descr_set(slot.ptr(), record.ptr(), value) != 0)
        throw py::error_already_set();
    }
    PyObject_GC_UnTrack(record.ptr());
    records.append(record);
  }
  return records;
}

}  // namespace
}  // namespace wl

PYBIND11_MODULE(_core, module) {
  wl::bind_header(module);
  wl::bind_reader(module);
  wl::bind_tensors(module);
  module.def("make_records", wl::make_records);
  module.def("simd_levels", wl::simd_levels);
  module.def("use_simd_level", wl::use_simd_level);
}
