// An index as its usual writers save it. As Python objects, a large one takes longer to read than
// all of its shards' headers. formats/index.py reads any other index, and explains any fault.
#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "json.h"

namespace wl {
namespace {

class WeightMap : JsonScanner {
 public:
  explicit WeightMap(py::bytes text) : JsonScanner(text), owner_(std::move(text)) {
    members([&](py::str, std::string_view key) {
      if (key != "weight_map") return check_value();
      if (!by_shard_.empty()) fail("a second weight_map");
      read_entries();
    });
    peek();
    if (at_ < text_.size() || by_shard_.empty()) fail("not an index");
  }

  py::list shards() {
    py::list names;
    for (const auto& [name, _] : by_shard_) names.append(decode(name));
    return names;
  }

  // Whether it lists these names, shard by shard, and no other. Both are mostly in the same order.
  bool lists(const std::vector<py::list>& held) const {
    if (held.size() != by_shard_.size()) return false;
    auto names = held.begin();
    for (const auto& [shard, listed] : by_shard_) {
      Names found;
      for (py::handle name : *names++) {
        Py_ssize_t size;
        const char* text = PyUnicode_AsUTF8AndSize(name.ptr(), &size);
        if (!text) return PyErr_Clear(), false;
        found.emplace_back(text, size);
      }
      if (found != listed && sorted(found) != sorted(listed)) return false;
    }
    return true;
  }

 private:
  using Names = std::vector<std::string_view>;

  static Names sorted(Names names) {
    if (!std::is_sorted(names.begin(), names.end())) std::sort(names.begin(), names.end());
    return names;
  }

  void check_value() {
    size_t start = at_;
    skip_value(1);
    py::module_::import("json").attr("loads")(py::str(text_.data() + start, at_ - start));
  }

  void read_entries() {
    size_t start = at_;
    auto last = by_shard_.end();
    Names all;
    sequence('{', '}', [&] {
      std::string_view name = string();
      expect(':');
      std::string_view shard = string();
      if (last == by_shard_.end() || last->first != shard)
        last = by_shard_.try_emplace(shard).first;
      last->second.push_back(name);
      all.push_back(name);
    });
    if (by_shard_.empty()) fail("an empty weight_map");
    py::str valid(text_.data() + start, at_ - start);
    if (text_.substr(start, at_ - start).find('\\') != text_.npos) fail("an escape");
    all = sorted(std::move(all));
    if (std::adjacent_find(all.begin(), all.end()) != all.end()) fail("a repeated name");
  }

  py::bytes owner_;
  std::map<std::string_view, Names> by_shard_;
};

}  // namespace

void bind_index(py::module_& module) {
  py::class_<WeightMap>(module, "WeightMap")
      .def(py::init<py::bytes>())
      .def("shards", &WeightMap::shards)
      .def("lists", &WeightMap::lists);
}

}  // namespace wl
