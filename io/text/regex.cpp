#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <new>
#include <optional>
#include <string>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <troupe/io/error.hpp>
#include <troupe/io/limits.hpp>
#include <troupe/io/text/regex.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr std::size_t kib = 1024;
constexpr std::size_t max_stack_kib = 256 * kib;
// This is enough for a pattern that is quadratic in a few thousand bytes, or linear in any number.
constexpr std::size_t base_steps = 200'000'000 / budget_divisor;
constexpr std::size_t steps_per_byte = 500;

template <class T>
using Handle = std::unique_ptr<T, void (*)(T*)>;

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data()); }

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> buffer{};
  pcre2_get_error_message(error, buffer.data(), buffer.size());
  return reinterpret_cast<const char*>(buffer.data());
}

/// What one thread needs to match.
///
/// PCRE2's own limit restarts at each position of the text and ignores scanning, so it does not bound a search.
/// A callout before each item of the pattern counts the items and the bytes between them instead.
class Matcher {
 public:
  Matcher() {
    if (!data_ || !context_) throw std::bad_alloc();
    pcre2_jit_stack_assign(context_.get(), nullptr, stack_.get());
    pcre2_set_heap_limit(context_.get(), max_stack_kib);
    pcre2_set_match_limit(context_.get(), std::numeric_limits<std::uint32_t>::max());
    pcre2_set_depth_limit(context_.get(), std::numeric_limits<std::uint32_t>::max());
    pcre2_set_callout(context_.get(), count_steps, this);
  }

  /// Returns the calling thread's matcher, which now draws on `budget`.
  static Matcher& start(Regex::Budget& budget) {
    thread_local Matcher matcher;
    matcher.budget_ = &budget;
    matcher.position_ = 0;
    return matcher;
  }

  int match(const pcre2_code* code, std::string_view text, std::size_t from) {
    return pcre2_match(code, units(text), text.size(), from, PCRE2_NO_UTF_CHECK, data_.get(), context_.get());
  }

  std::string_view matched(std::string_view text) const {
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data_.get());
    return text.substr(bounds[0], bounds[1] - bounds[0]);
  }

  /// Returns the first group of the match, or the whole match if that group took no part. The pattern must have groups.
  std::string_view first_group(std::string_view text) const {
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data_.get());
    return bounds[2] == PCRE2_UNSET ? matched(text) : text.substr(bounds[2], bounds[3] - bounds[2]);
  }

 private:
  static int count_steps(pcre2_callout_block* block, void* self) {
    auto& matcher = *static_cast<Matcher*>(self);
    const std::size_t now = block->current_position;
    const std::size_t steps = 1 + std::max(now, matcher.position_) - std::min(now, matcher.position_);
    if (steps > matcher.budget_->steps) return PCRE2_ERROR_MATCHLIMIT;
    matcher.budget_->steps -= steps;
    matcher.position_ = now;
    return 0;
  }

  Handle<pcre2_match_data> data_{pcre2_match_data_create(2, nullptr), pcre2_match_data_free};
  Handle<pcre2_jit_stack> stack_{pcre2_jit_stack_create(32 * kib, max_stack_kib* kib, nullptr), pcre2_jit_stack_free};
  Handle<pcre2_match_context> context_{pcre2_match_context_create(nullptr), pcre2_match_context_free};
  Regex::Budget* budget_ = nullptr;
  std::size_t position_ = 0;
};

}  // namespace

class Regex::Program {
 public:
  explicit Program(std::string_view pattern) : shown_(printable(pattern)) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    constexpr std::uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT;
    code_.reset(pcre2_compile(units(pattern), pattern.size(), options, &error, &offset, nullptr));
    if (!code_) throw InputError("the pattern '{}' is not valid at position {}: {}", shown_, offset, describe(error));
    // Where the system forbids a JIT, the interpreter gives the same matches.
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
  }

  std::optional<std::string_view> find(Matcher& matcher, std::string_view text, std::size_t from) const {
    const int result = matcher.match(code_.get(), text, from);
    if (result >= 0) return matcher.matched(text);
    if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
    throw Error("the pattern '{}' gave up on a text of {} bytes ({}). Avoid repeats that can match the same text twice",
                shown_, text.size(), describe(result));
  }

  bool has_groups() const {
    std::uint32_t groups = 0;
    pcre2_pattern_info(code_.get(), PCRE2_INFO_CAPTURECOUNT, &groups);
    return groups > 0;
  }

 private:
  std::string shown_;
  Handle<pcre2_code> code_{nullptr, pcre2_code_free};
};

Regex::Budget::Budget(std::string_view text) : steps(base_steps + steps_per_byte * text.size()) {}

Regex::Regex(std::string_view pattern) : program_(std::make_shared<Program>(pattern)) {}

bool Regex::search(std::string_view text) const {
  const std::string valid = to_valid_utf8(text);
  Budget budget(valid);
  return program_->find(Matcher::start(budget), valid, 0).has_value();
}

std::optional<std::string_view> Regex::extract(std::string_view text) const {
  ensure(is_valid_utf8(text), "the text to search is valid UTF-8");
  Budget budget(text);
  Matcher& matcher = Matcher::start(budget);
  const auto match = program_->find(matcher, text, 0);
  return match && program_->has_groups() ? matcher.first_group(text) : match;
}

std::optional<std::string_view> Regex::extract_last(std::string_view text) const {
  ensure(is_valid_utf8(text), "the text to search is valid UTF-8");
  Budget budget(text);
  Matcher& matcher = Matcher::start(budget);
  std::optional<std::string_view> last;
  for (std::size_t from = 0; from < text.size();) {
    const auto match = program_->find(matcher, text, from);
    if (!match) break;
    if (!match->empty()) last = program_->has_groups() ? matcher.first_group(text) : *match;
    const std::size_t end = static_cast<std::size_t>(match->data() - text.data()) + match->size();
    from = std::max(end, from + first_char(text.substr(from)).size);
  }
  return last;
}

void Regex::find_all(std::string_view text, std::vector<std::string_view>& matches, Budget& budget) const {
  ensure(is_valid_utf8(text), "the text to split is valid UTF-8");
  Matcher& matcher = Matcher::start(budget);
  std::size_t from = 0;
  std::size_t last_end = std::string_view::npos;
  while (const auto match = program_->find(matcher, text, from)) {
    const std::size_t end = static_cast<std::size_t>(match->data() - text.data()) + match->size();
    if (end != last_end) {
      matches.push_back(*match);
      from = last_end = end;
    } else if (from < text.size()) {
      from += first_char(text.substr(from)).size;  // An empty match where the last one ended does not count.
    } else {
      break;
    }
  }
}

}  // namespace troupe
