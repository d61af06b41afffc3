#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

#include <troupe/io/error.hpp>

/// Lists the members of a struct that cross a wire: all of them.
#define TROUPE_WIRE(...)                               \
  auto wire_fields() { return std::tie(__VA_ARGS__); } \
  auto wire_fields() const { return std::tie(__VA_ARGS__); }

/// These functions turn structs into bytes and back, for messages between processes of one build. Numbers keep their
/// exact bits, NaN included. Members may be numbers, enums, strings, vectors and other such structs.
namespace troupe::wire {

template <class T>
concept Struct = requires(T& value) { value.wire_fields(); };

template <class T>
concept Scalar = std::is_arithmetic_v<T> || std::is_enum_v<T>;

/// Takes the place of a string in put(), to find how long that will be.
struct Length {
  std::size_t bytes = 0;
  void append(const char* /*data*/, std::size_t count) { bytes += count; }
};

template <class T>
void put(auto& out, const T& value) {
  if constexpr (Scalar<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (Struct<T>) {
    std::apply([&](const auto&... field) { (put(out, field), ...); }, value.wire_fields());
  } else {
    put(out, static_cast<std::uint64_t>(value.size()));
    if constexpr (Scalar<typename T::value_type>) {
      out.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof(typename T::value_type));
    } else {
      for (const auto& element : value) put(out, element);
    }
  }
}

inline void take_bytes(std::string_view& in, void* to, std::size_t count) {
  if (count > in.size()) throw Error("a message is cut short");
  if (count > 0) std::memcpy(to, in.data(), count);
  in.remove_prefix(count);
}

template <class T>
void take(std::string_view& in, T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    std::uint8_t byte = 0;
    take(in, byte);
    value = byte != 0;
  } else if constexpr (Scalar<T>) {
    take_bytes(in, &value, sizeof value);
  } else if constexpr (Struct<T>) {
    std::apply([&](auto&... field) { (take(in, field), ...); }, value.wire_fields());
  } else {
    std::uint64_t size = 0;
    take(in, size);
    using Element = T::value_type;
    if (size > in.size() / (Scalar<Element> ? sizeof(Element) : 1)) throw Error("a message is cut short");
    if constexpr (Scalar<Element>) {
      value.resize(size);
      take_bytes(in, value.data(), size * sizeof(Element));
    } else {
      // The elements are added one at a time, so that memory is taken only for the elements that are there.
      for (value.clear(); value.size() < size;) take(in, value.emplace_back());
    }
  }
}

template <Struct T>
std::string encode(const T& value) {
  Length length;
  put(length, value);
  std::string out;
  out.reserve(length.bytes);
  put(out, value);
  return out;
}

template <Struct T>
T decode(std::string_view in) {
  T value{};
  take(in, value);
  if (!in.empty()) throw Error("a message has {} bytes too many", in.size());
  return value;
}

}  // namespace troupe::wire
