// The file is a sequence of TFRecords, each with an Event of TensorFlow's event.proto. That takes seven fields of
// protobuf's encoding, which is too little to link the library for.

#include <bit>

#include <troupe/io/formats/tensorboard.hpp>
#include <troupe/io/formats/wire.hpp>

namespace troupe {
namespace {

static_assert(std::endian::native == std::endian::little);

std::string bytes_of(auto number) {
  std::string bytes;
  wire::put(bytes, number);
  return bytes;
}

std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string field(unsigned number, std::int64_t value) { return varint(number << 3) + varint(value); }
std::string field(unsigned number, double value) { return varint((number << 3) | 1) + bytes_of(value); }
std::string field(unsigned number, float value) { return varint((number << 3) | 5) + bytes_of(value); }
std::string field(unsigned number, const std::string& value) {
  return varint((number << 3) | 2) + varint(value.size()) + value;
}

std::uint32_t masked_crc32c(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<std::uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (0x82f63b78U * (crc & 1));
  }
  return std::rotr(~crc, 15) + 0xa282ead8U;
}

// These are the field numbers of an Event, of its Summary, and of a Value in that.
constexpr unsigned event_time = 1, event_step = 2, event_file_version = 3, event_summary = 5;
constexpr unsigned summary_value = 1, value_tag = 1, value_number = 2;

}  // namespace

TensorBoardFile::TensorBoardFile(const fs::path& path, double time) : file_(path, File::Mode::replace) {
  write_record(field(event_time, time) + field(event_file_version, "brain.Event:2"));
}

void TensorBoardFile::write(std::int64_t step, double time, std::span<const Scalar> scalars) {
  std::string summary;
  for (const auto& [tag, number] : scalars) {
    summary += field(summary_value, field(value_tag, tag) + field(value_number, number));
  }
  write_record(field(event_time, time) + field(event_step, step) + field(event_summary, summary));
}

void TensorBoardFile::write_record(const std::string& event) {
  const std::string length = bytes_of(std::uint64_t{event.size()});
  file_.write(length + bytes_of(masked_crc32c(length)) + event + bytes_of(masked_crc32c(event)));
}

}  // namespace troupe
