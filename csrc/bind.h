// The parts of weight_loader._core. _core.pyi describes them for Python.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace wl {

namespace py = pybind11;

void bind_header(py::module_& module);
void bind_index(py::module_& module);
void bind_kernels(py::module_& module);
void bind_reader(py::module_& module);
void bind_tensors(py::module_& module);

}  // namespace wl
