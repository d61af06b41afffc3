#include <algorithm>
#include <array>
#include <utility>

#include <iconv.h>

#include <troupe/io/bounded_read.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/text_reader.hpp>

namespace troupe {
namespace {

/// People give these kinds of files in place of text. Each is known by its first bytes.
constexpr std::array<std::pair<std::string_view, std::string_view>, 5> mistakes{{
    {"\x1F\x8B", "is compressed with gzip. Unpack it"},
    {"\x28\xB5\x2F\xFD", "is compressed with zstd. Unpack it"},
    {"PK\x03\x04", "is a spreadsheet or a zip archive. Save it as CSV, or unpack it"},
    {"version https://git-lfs", "is only a pointer of Git LFS. Run git lfs pull"},
    {"```", "starts with a Markdown code fence. Remove the lines with ```"},
}};

}  // namespace

TextReader::TextReader(const fs::path& path) : file_(path, File::Mode::read), name_(path.string()) {
  if (peek(2) == "\xFF\xFE" || peek(2) == "\xFE\xFF") {
    utf16_ = {::iconv_open("UTF-8", "UTF-16"), ::iconv_close};
    undecoded_ = std::exchange(text_, {});
  }
  if (peek(utf8_mark.size()) == utf8_mark) take(utf8_mark.size());
  for (const auto& [start, mistake] : mistakes) {
    if (peek(start.size()) == start) throw InputError("{} {}", name_, mistake);
  }
  if (peek(2).find('\0') != std::string_view::npos) {
    throw InputError("{} is no text, or is UTF-32, or UTF-16 without a byte-order mark. Save it as UTF-8", name_);
  }
}

bool TextReader::fill() {
  text_.erase(0, std::exchange(start_, 0));
  if (!utf16_) return read_more(file_, text_);
  const bool more = read_more(file_, undecoded_);
  std::size_t left = undecoded_.size(), room = 2 * left;
  std::string decoded(room, '\0');
  char *in = undecoded_.data(), *out = decoded.data();
  // What is left with EINVAL is the start of a character that the next piece completes.
  if (::iconv(utf16_.get(), &in, &left, &out, &room) == SIZE_MAX && (errno != EINVAL || !more)) {
    throw InputError("{} is broken UTF-16. Save it again, as UTF-8", name_);
  }
  text_.append(decoded.data(), out);
  undecoded_.erase(0, undecoded_.size() - left);
  return more;
}

bool TextReader::reach(std::size_t ahead) {
  if (ahead > max_row_bytes) {
    throw InputError("{}, line {}: the row is longer than {} MiB. Look for a quote or bracket that is not closed",
                     name_, line_, max_row_bytes >> 20);
  }
  return peek(ahead + 1).size() > ahead;
}

std::string_view TextReader::peek(std::size_t bytes) {
  while (text_.size() - start_ < bytes && fill()) continue;
  return std::string_view(text_).substr(start_, bytes);
}

std::string_view TextReader::take(std::size_t bytes) {
  const std::string_view taken = peek(bytes);
  start_ += taken.size();
  const auto feeds = std::ranges::count(taken, '\n');
  line_ += feeds > 0 ? feeds : std::ranges::count(taken, '\r');
  return taken;
}

std::size_t TextReader::find(char byte) {
  for (std::size_t searched = 0;;) {
    if (const auto found = text_.find(byte, start_ + searched); found != std::string::npos) return found - start_;
    searched = text_.size() - start_;
    if (searched > max_row_bytes || !fill()) return std::string::npos;
  }
}

std::optional<std::string_view> TextReader::take_line() {
  // Old Macs end lines with a carriage return alone.
  if (line_end_ == '\0') line_end_ = find('\n') == std::string::npos ? '\r' : '\n';
  const std::size_t length = find(line_end_);
  if (start_ == text_.size()) return std::nullopt;
  const std::string_view line = std::string_view(text_).substr(start_, length);
  if (line.size() > max_row_bytes) {
    throw InputError("{}, line {}: longer than {} MiB. Save the file as JSON Lines: one {{...}} per line", name_, line_,
                     max_row_bytes >> 20);
  }
  start_ = std::min(text_.size(), start_ + line.size() + 1);
  ++line_;
  return line;
}

std::string read_text(const fs::path& path, std::size_t max_bytes) {
  TextReader text(path);
  const std::string_view all = text.peek(max_bytes + 1);
  if (all.size() <= max_bytes) return std::string(all);
  throw InputError("{} is larger than {} MiB. Check that it is the right file", path.string(), max_bytes >> 20);
}

}  // namespace troupe
