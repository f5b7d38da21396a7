#include "bind.h"
#include "convert.h"
// After Python.h.
#include <structmember.h>

namespace wl {
namespace {

// Instances of a slotted dataclass, from one list a field. Ten times as fast as calling a frozen
// class, which matters at 100,000 tensors. Their fields form no cycles, so the collector need not
// visit them.
py::list make_records(const py::type& type, const py::dict& columns) {
  auto* kind = reinterpret_cast<PyTypeObject*>(type.ptr());
  std::vector<std::pair<Py_ssize_t, py::list>> fields;  // a slot's offset, and its values
  for (auto [name, values] : columns) {
    py::object slot = type.attr(name);
    auto* member = reinterpret_cast<PyMemberDescrObject*>(slot.ptr());
    if (!Py_IS_TYPE(slot.ptr(), &PyMemberDescr_Type) || PyDescr_TYPE(member) != kind ||
        member->d_member->type != T_OBJECT_EX)
      throw py::value_error("each column must name a slot");
    fields.emplace_back(member->d_member->offset, values.cast<py::list>());
  }
  size_t count = fields.at(0).second.size();
  for (const auto& [offset, values] : fields)
    if (values.size() != count) throw py::value_error("the columns differ in length");
  py::list records;
  for (size_t i = 0; i < count; ++i) {
    auto record = py::reinterpret_steal<py::object>(kind->tp_alloc(kind, 0));
    if (!record) throw py::error_already_set();
    PyObject_GC_UnTrack(record.ptr());
    for (const auto& [offset, values] : fields) {
      auto* slot = reinterpret_cast<PyObject**>(reinterpret_cast<char*>(record.ptr()) + offset);
      *slot = Py_NewRef(PyList_GET_ITEM(values.ptr(), i));
    }
    records.append(record);
  }
  return records;
}

}  // namespace
}  // namespace wl

PYBIND11_MODULE(_core, module) {
  wl::bind_header(module);
  wl::bind_index(module);
  wl::bind_kernels(module);
  wl::bind_reader(module);
  wl::bind_tensors(module);
  module.def("make_records", wl::make_records);
  module.def("simd_levels", wl::simd_levels);
  module.def("use_simd_level", wl::use_simd_level);
}
