// An index as its usual writers save it. As Python objects, a large one takes longer to read than
// all of its shards' headers. formats/index.py reads any other index, and explains any fault.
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
      if (!entries_.empty()) fail("a second weight_map");
      read_entries();
    });
    peek();
    if (at_ < text_.size() || entries_.empty()) fail("not an index");
  }

  py::list shards() {
    py::list names;
    for (const auto& [name, _] : by_shard_) names.append(decode(name));
    return names;
  }

  // Whether it lists these names, shard by shard, and no other. A shard's names are distinct.
  bool lists(const std::vector<py::list>& held) const {
    if (held.size() != by_shard_.size()) return false;
    auto names = held.begin();
    for (const auto& [shard, count] : by_shard_) {
      if (names->size() != count) return false;
      for (py::handle name : *names++)
        if (size_t entry = table_[place_of(name.cast<std::string_view>())];
            !entry || entries_[entry - 1].shard != shard)
          return false;
    }
    return true;
  }

 private:
  struct Entry {
    std::string_view name, shard;
  };

  void check_value() {
    size_t start = at_;
    skip_value(1);
    py::module_::import("json").attr("loads")(py::str(text_.data() + start, at_ - start));
  }

  void read_entries() {
    size_t start = at_;
    auto last = by_shard_.end();
    sequence('{', '}', [&] {
      std::string_view name = string();
      expect(':');
      std::string_view shard = string();
      if (last == by_shard_.end() || last->first != shard)
        last = by_shard_.try_emplace(shard).first;
      ++last->second;
      entries_.push_back({name, shard});
    });
    if (entries_.empty()) fail("an empty weight_map");
    py::str valid(text_.data() + start, at_ - start);
    if (text_.substr(start, at_ - start).find('\\') != text_.npos) fail("an escape");
    size_t size = 1;
    while (size < 2 * entries_.size()) size *= 2;
    table_.resize(size);
    for (size_t i = 0; i < entries_.size(); ++i)
      if (std::exchange(table_[place_of(entries_[i].name)], i + 1)) fail("a repeated name");
  }

  // Python's own hash is seeded for each process, so no file can be made to collide.
  size_t place_of(std::string_view name) const {
    size_t mask = table_.size() - 1;
    for (size_t at = PyHash_GetFuncDef()->hash(name.data(), name.size());; ++at)
      if (size_t entry = table_[at & mask]; !entry || entries_[entry - 1].name == name)
        return at & mask;
  }

  py::bytes owner_;
  std::vector<Entry> entries_;
  std::vector<uint32_t> table_;  // an entry's number from 1, or 0 for none
  std::map<std::string_view, size_t> by_shard_;
};

}  // namespace

void bind_index(py::module_& module) {
  py::class_<WeightMap>(module, "WeightMap")
      .def(py::init<py::bytes>())
      .def("shards", &WeightMap::shards)
      .def("lists", &WeightMap::lists);
}

}  // namespace wl
