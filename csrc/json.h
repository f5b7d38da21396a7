// Steps through JSON text, for parsers that build no Python object that they do not need.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>

#include "bind.h"

namespace wl {

class JsonScanner {
 protected:
  static constexpr int kMostNesting = 32;

  explicit JsonScanner(std::string_view text) : text_(text) {}

  [[noreturn]] void fail(const std::string& cause) const {
    throw py::value_error(cause + " (at byte " + std::to_string(at_) + " of the header)");
  }

  char peek() {
    for (; at_ < text_.size(); ++at_) {
      char c = text_[at_];
      if (c != ' ' && c != '\n' && c != '\r' && c != '\t') return c;
    }
    return 0;
  }

  bool take(char wanted) { return peek() == wanted && ++at_; }

  void expect(char wanted) {
    if (!take(wanted)) fail(std::string("expected '") + wanted + "'");
  }

  bool take_word(std::string_view word) {
    peek();
    if (text_.substr(at_, word.size()) != word) return false;
    at_ += word.size();
    return true;
  }

  // The text between the quotes, with its escapes left in.
  std::string_view string() {
    expect('"');
    for (size_t start = at_; at_ < text_.size(); ++at_) {
      unsigned char c = text_[at_];
      if (c == '"') return text_.substr(start, at_++ - start);
      if (c < ' ') fail("a string holds a control character");
      if (c == '\\' && at_ + 1 < text_.size()) ++at_;
    }
    fail("a string has no end");
  }

  py::str decode(std::string_view raw) {
    try {
      if (raw.find('\\') == raw.npos) return py::str(raw.data(), raw.size());
      py::str text =
          py::module_::import("json").attr("loads")(py::str(raw.data() - 1, raw.size() + 2));
      text.attr("encode")();  // refuses half a surrogate pair
      return text;
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_ValueError)) throw;
      fail("a string is not valid UTF-8 or has a bad escape");
    }
  }

  std::string unescape(std::string_view raw) {
    return raw.find('\\') == raw.npos ? std::string(raw) : std::string(decode(raw));
  }

  template <class Visit>
  void sequence(char open, char close, Visit visit) {
    expect(open);
    if (take(close)) return;
    do visit();
    while (take(','));
    expect(close);
  }

  template <class Visit>
  void members(Visit visit) {
    sequence('{', '}', [&] {
      std::string_view raw = string();
      expect(':');
      py::str name = decode(raw);
      visit(name, raw.find('\\') == raw.npos ? raw : std::string_view(unescape(raw)));
    });
  }

  void skip_value(int depth) {
    if (depth > kMostNesting && (peek() == '[' || peek() == '{'))
      throw std::overflow_error(std::to_string(kMostNesting) + " levels of nesting");
    if (peek() == '"') return (void)string();
    if (peek() == '[') return sequence('[', ']', [&] { skip_value(depth + 1); });
    if (peek() == '{') return members([&](py::str, std::string_view) { skip_value(depth + 1); });
    if (take_word("true") || take_word("false") || take_word("null")) return;
    size_t end = std::min(text_.find_first_not_of("0123456789+-.eE", at_), text_.size());
    if (end == at_) fail("expected a value");
    at_ = end;
  }

  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace wl
