// The JSON of a safetensors header. A general parser builds five Python objects for each tensor,
// which is most of the time it takes to open a large model. This one only checks the syntax;
// formats/safetensors.py checks what it says.
#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "json.h"

namespace wl {
namespace {

class HeaderParser : JsonScanner {
 public:
  HeaderParser(std::string_view text, size_t most_dimensions)
      : JsonScanner(text), most_dimensions_(most_dimensions) {}

  py::tuple parse() {
    py::dict metadata;
    bool has_metadata = false;
    members([&](py::str name, std::string_view plain) {
      if (plain != "__metadata__") return entry(std::move(name));
      if (std::exchange(has_metadata, true)) fail("__metadata__ appears twice");
      if (take_word("null")) return;
      members([&](py::str key, std::string_view) {
        if (peek() != '"') fail("the metadata value of " + quoted(key) + " is not a string");
        metadata[key] = decode(string());
      });
    });
    peek();
    if (at_ < text_.size()) fail("more text follows the header's closing brace");
    py::array_t<int64_t> rows({names_.size(), size_t{3}});
    std::copy(rows_.begin(), rows_.end(), rows.mutable_data());
    return py::make_tuple(names_, rows, kinds_, metadata);
  }

 private:
  static std::string quoted(const py::str& name) {
    return py::repr(name[py::slice(0, 200, 1)]).cast<std::string>();
  }

  void integers(const py::str& name, const char* field, size_t most, std::vector<int64_t>& values) {
    auto refuse = [&](const std::string& cause) {
      fail(std::string("the ") + field + " of " + quoted(name) + " " + cause);
    };
    values.clear();
    if (peek() != '[') refuse("is not a list");
    sequence('[', ']', [&] {
      if (values.size() == most && &values == &shape_)
        throw std::overflow_error(std::to_string(most) + " dimensions, at " + quoted(name));
      if (values.size() == most) refuse("has more than " + std::to_string(most) + " numbers");
      peek();
      size_t start = at_;
      int64_t value = 0;
      for (; at_ < text_.size() && text_[at_] >= '0' && text_[at_] <= '9'; ++at_) {
        if (at_ - start == 18) refuse("holds a number that is too large");
        value = value * 10 + (text_[at_] - '0');
      }
      bool leading_zero = at_ - start > 1 && text_[start] == '0';
      if (at_ == start || leading_zero || peek() == '.')
        refuse("holds something other than whole numbers from 0 up");
      values.push_back(value);
    });
  }

  void entry(py::str name) {
    if (peek() != '{') fail("the entry for " + quoted(name) + " is not an object");
    std::string dtype;
    int seen = 0;
    auto first = [&](int field) {
      if (seen & field) fail("the entry for " + quoted(name) + " repeats a field");
      seen |= field;
    };
    sequence('{', '}', [&] {
      std::string_view field = string();
      std::string unescaped;
      if (field.find('\\') != field.npos) field = unescaped = decode(field);
      expect(':');
      if (field == "dtype") {
        first(1);
        dtype = unescape(string());
      } else if (field == "shape") {
        first(2);
        integers(name, "shape", most_dimensions_, shape_);
      } else if (field == "data_offsets") {
        first(4);
        integers(name, "data_offsets", 2, offsets_);
      } else {
        skip_value(3);  // other writers add fields, which the reference reader ignores too
      }
    });
    if (seen != 7 || offsets_.size() != 2)
      fail("the entry for " + quoted(name) + " needs a dtype, a shape and two data_offsets");
    rows_.insert(rows_.end(), {kind_of(dtype), offsets_[0], offsets_[1]});
    names_.append(name);
  }

  // Models repeat a few pairs of dtype and shape, so each is built, and later checked, once.
  int64_t kind_of(const std::string& dtype) {
    key_.assign(1, static_cast<char>(shape_.size()));
    for (int64_t length : shape_)
      key_.append(reinterpret_cast<const char*>(&length), sizeof length);
    key_ += dtype;
    auto [found, is_new] = kind_numbers_.try_emplace(key_, kind_numbers_.size());
    if (is_new) kinds_.append(py::make_tuple(py::bytes(dtype), py::tuple(py::cast(shape_))));
    return found->second;
  }

  size_t most_dimensions_;
  py::list names_, kinds_;
  std::vector<int64_t> rows_, shape_, offsets_;
  std::string key_;
  std::unordered_map<std::string, int64_t> kind_numbers_;
};

}  // namespace

void bind_header(py::module_& module) {
  module.def("parse_safetensors_header", [](const py::buffer& header, size_t most_dimensions) {
    py::buffer_info view = header.request();
    std::string_view text(static_cast<const char*>(view.ptr), view.size * view.itemsize);
    return HeaderParser(text, most_dimensions).parse();
  });
}

}  // namespace wl
